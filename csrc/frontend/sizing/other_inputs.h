#pragma once

#include <cleave/inputs.h>

#include <set>
#include <vector>

#include "frontend/analysis.h"

/// A plan must hold for all inputs of the example's shapes, and not for the example alone.
namespace cleave {

/// The layouts that a caller's tensors are likely to have. With all dimensions reversed, no two can be merged by a
/// view.
enum class InputLayout : std::uint8_t { kContiguous, kReversed, kChannelsLast };

/// The example in a layout, as meta tensors or with its data. The arguments at the positions `kept` stay as they are.
Inputs in_layout(const Inputs& example, InputLayout layout, const std::set<std::size_t>& kept, bool with_data);

/// The strides of the inputs' dimensions that have more than one element. Inputs of equal shapes differ only in those.
std::vector<std::int64_t> telling_strides(const Inputs& inputs);

/// The positions of the method's arguments that a node's first input is computed from.
std::set<std::size_t> arguments_behind(const jit::Node* node);

/// Gives `graph` room for all that `other` needs, if a method takes the same steps in both. Returns whether it does.
/// `cuda_workspace` stays as it is: an argument whose last stride is not 1 would else rule out all fused attention.
bool merge_run(const MethodAnalysis& method, const TaskGraph& other, TaskGraph& graph);

}  // namespace cleave
