#pragma once

#include <cleave/inputs.h>

#include "frontend/sizing/run.h"
#include "graph/model.h"

namespace cleave {

/// Throws the error for a run on real tensors that failed.
[[noreturn]] void fail_on_example(const Analysis& analysis, const MethodAnalysis& method, const Inputs& example,
                                  const RunFailure& failure);

/// Runs a method on a copy of its module's state and of `inputs`, which start with `self`, and appends the values
/// and steps to `sized`. Branches that other inputs may take run too, on shapes. Throws RunFailure.
RunSummary record_run(const Analysis& analysis, const MethodAnalysis& method, const Inputs& inputs, c10::Device caller,
                      const RunOptions& options, Model& sized);

}  // namespace cleave
