#pragma once

#include <cleave/inputs.h>
#include <cleave/plan.h>

#include <set>

#include "frontend/analysis.h"

namespace cleave {

/// The tensors that an operator took and made.
using Signature = std::pair<std::vector<TensorInfo>, std::vector<TensorInfo>>;

struct SizedGraph {
  TaskGraph graph;
  Plan::Sizing sizing;
  IdVector<TaskId, std::set<Signature>> signatures;
};

/// Sizes every value of each method from its example, which starts with `self`. It works on shapes alone where it
/// can, with upper bounds for sizes that depend on data, and otherwise runs the example on the host.
/// Throws if the method itself fails on its example.
SizedGraph size_values(const Analysis& analysis, const std::vector<Inputs>& examples);

/// The same graph for each other set of examples. What its operators take and make is added to `sized`.
std::vector<TaskGraph> size_others(const Analysis& analysis, const std::vector<std::vector<Inputs>>& others,
                                   SizedGraph& sized);

}  // namespace cleave
