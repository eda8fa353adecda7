#include "frontend/sizing/other_inputs.h"

#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "ir/values.h"

namespace cleave {
namespace {

/// The dimensions, from the one with the largest stride to the one with the smallest.
std::vector<std::int64_t> dimension_order(std::int64_t dimensions, InputLayout layout) {
  std::vector<std::int64_t> order(dimensions);
  std::iota(order.begin(), order.end(), 0);
  if (layout == InputLayout::kReversed) {
    std::ranges::reverse(order);
  } else if (layout == InputLayout::kChannelsLast && dimensions >= 4) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return order;
}

std::span<const Step> steps_of(const MethodAnalysis& method, const TaskGraph& graph) {
  const std::size_t first = graph.tasks[method.entry].first_step;
  return std::span(graph.steps).subspan(first, graph.tasks[method.exit].last_step - first);
}

/// For each value of `other`, the one that plays its part in `graph`. Nothing, if their steps differ.
std::optional<std::unordered_map<ValueId, ValueId>> match_values(const MethodAnalysis& method, const TaskGraph& other,
                                                                 const TaskGraph& graph) {
  std::unordered_map<ValueId, ValueId> matches;
  const auto same_value = [&](ValueId theirs, ValueId ours) {
    const Value& a = other.values[theirs];
    const Value& b = graph.values[ours];
    return a.maker == b.maker && a.weight == b.weight && matches.try_emplace(theirs, ours).first->second == ours;
  };
  const auto same_use = [&](const Use& a, const Use& b) { return a.kind == b.kind && same_value(a.value, b.value); };
  const auto same_step = [&](const Step& a, const Step& b) {
    const auto has_known_base = [&](ValueId id) {
      const ValueId base = other.values[id].base;
      return base == kNone<ValueId> || matches.contains(base) || graph.values[matches.at(id)].base != kNone<ValueId>;
    };
    return a.task == b.task && a.untaken == b.untaken && std::ranges::equal(a.uses, b.uses, same_use) &&
           std::ranges::equal(a.makes, b.makes, same_value) && std::ranges::all_of(a.makes, has_known_base);
  };
  if (!std::ranges::equal(steps_of(method, other), steps_of(method, graph), same_step)) {
    return std::nullopt;
  }
  return matches;
}

}  // namespace

Inputs in_layout(const Inputs& example, InputLayout layout, const std::set<std::size_t>& kept, bool with_data) {
  DeepCopy lay_out([&](const at::Tensor& tensor) {
    if (!is_plain(tensor) || tensor.dim() == 0) {
      return tensor;
    }
    const at::Tensor other = at::empty_permuted(tensor.sizes(), dimension_order(tensor.dim(), layout),
                                                tensor.options().device(with_data ? at::kCPU : at::kMeta));
    return (with_data ? other.copy_(tensor.detach()) : other).set_requires_grad(tensor.requires_grad());
  });
  Inputs inputs = example;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    if (!inputs[at].isModule() && !kept.contains(at)) {
      inputs[at] = lay_out(inputs[at]);
    }
  }
  return inputs;
}

std::vector<std::int64_t> telling_strides(const Inputs& inputs) {
  std::vector<std::int64_t> strides;
  for (const c10::IValue& input : inputs) {
    for_each_tensor(input.isModule() ? c10::IValue() : input, [&](const at::Tensor& tensor) {
      for (std::int64_t axis = 0; is_plain(tensor) && tensor.numel() > 0 && axis < tensor.dim(); ++axis) {
        strides.push_back(tensor.size(axis) > 1 ? tensor.stride(axis) : 0);
      }
    });
  }
  return strides;
}

std::set<std::size_t> arguments_behind(const jit::Node* node) {
  std::set<std::size_t> arguments;
  std::unordered_set<const jit::Value*> seen;
  std::vector<const jit::Value*> pending;
  if (node != nullptr && !node->inputs().empty()) {
    pending.push_back(node->input(0));
  }
  while (!pending.empty()) {
    const jit::Value* value = pending.back();
    pending.pop_back();
    if (!holds_tensors(value->type()) || !seen.insert(value).second) {
      continue;
    }
    if (value->node() == value->owningGraph()->param_node()) {
      arguments.insert(value->offset());
    }
    pending.insert(pending.end(), value->node()->inputs().begin(), value->node()->inputs().end());
    for (const jit::Block* block : value->node()->blocks()) {
      pending.insert(pending.end(), block->outputs().begin(), block->outputs().end());
    }
  }
  return arguments;
}

bool merge_run(const MethodAnalysis& method, const TaskGraph& other, TaskGraph& graph) {
  const std::optional<std::unordered_map<ValueId, ValueId>> matches = match_values(method, other, graph);
  if (!matches) {
    return false;
  }
  for (const auto& [theirs, ours] : *matches) {
    const Value& from = other.values[theirs];
    Value& to = graph.values[ours];
    to.bytes = std::max(to.bytes, from.bytes);
    to.strided |= from.strided;
    if (from.storage > to.storage) {
      to.other_storage = std::max(to.other_storage, from.storage);
    }
    if (from.base != kNone<ValueId> && to.base == kNone<ValueId>) {
      to.other_base = matches->at(from.base);
    }
  }
  std::size_t at = graph.tasks[method.entry].first_step;
  for (const Step& from : steps_of(method, other)) {
    Step& to = graph.steps[at++];
    to.workspace = std::max(to.workspace, from.workspace);
  }
  return true;
}

}  // namespace cleave
