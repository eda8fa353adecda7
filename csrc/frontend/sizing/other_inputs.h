#pragma once

#include <cleave/inputs.h>

#include <vector>

#include "frontend/analysis.h"

/// A plan must hold for all inputs of the example's shapes, and not for the example alone.
namespace cleave {

/// The example again, as meta tensors or with its data, in each other layout that a caller is likely to have:
/// contiguous, channels last, and with all dimensions reversed. In the last, no two dimensions can be merged by a view.
std::vector<Inputs> in_other_layouts(const MethodAnalysis& method, const Inputs& example, bool with_data);

/// Gives `graph` room for all that `other` needs, if a method takes the same steps in both. Returns whether it does.
/// `cuda_workspace` stays as it is: an argument whose last stride is not 1 would else rule out all fused attention.
bool merge_run(const MethodAnalysis& method, const TaskGraph& other, TaskGraph& graph);

}  // namespace cleave
