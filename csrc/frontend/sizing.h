#pragma once

#include <cleave/inputs.h>
#include <cleave/plan.h>

#include "frontend/analysis.h"
#include "frontend/examples.h"
#include "frontend/sizing/run.h"
#include "graph/model.h"

namespace cleave {

/// Sizes every value of each method from its example, which starts with `self`. It works on shapes alone where it
/// can, with upper bounds for sizes that depend on data, and otherwise runs the example on the host.
/// Throws if the method itself fails on its example.
Model size_values(const Analysis& analysis, const std::vector<Inputs>& examples);

/// Runs each method as `size_values` does, to see what its values are.
ExampleValues example_values(const Analysis& analysis, const std::vector<Inputs>& examples);

/// Sizes an analysis on all the examples, with room for other inputs of their shapes and for later calls, and adds what
/// else the planner needs to know.
Model build_model(const Analysis& analysis, const Examples& examples);

}  // namespace cleave
