#include "frontend/sizing/other_inputs.h"

#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "ir/values.h"

namespace cleave {
namespace {

enum class InputLayout : std::uint8_t { kContiguous, kReversed, kChannelsLast };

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

/// The strides that matter: those of the dimensions with more than one element.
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

std::vector<Inputs> in_other_layouts(const MethodAnalysis& method, const Inputs& example, bool with_data) {
  std::vector<Inputs> others;
  std::vector<std::vector<std::int64_t>> seen{telling_strides(example)};
  for (const InputLayout layout : {InputLayout::kContiguous, InputLayout::kReversed, InputLayout::kChannelsLast}) {
    DeepCopy lay_out([&](const at::Tensor& tensor) {
      if (!is_plain(tensor) || tensor.dim() == 0) {
        return tensor;
      }
      const at::Tensor other = at::empty_permuted(tensor.sizes(), dimension_order(tensor.dim(), layout),
                                                  tensor.options().device(with_data ? at::kCPU : at::kMeta));
      return (with_data ? other.copy_(tensor.detach()) : other).set_requires_grad(tensor.requires_grad());
    });
    Inputs inputs = example;
    for (std::size_t at = 0; at < inputs.size(); ++at) {  // A cache is laid out by the method that returned it.
      if (!inputs[at].isModule() && std::ranges::count(method.program.cache, at, &CacheArgument::input) == 0) {
        inputs[at] = lay_out(inputs[at]);
      }
    }
    if (std::vector<std::int64_t> strides = telling_strides(inputs); std::ranges::count(seen, strides) == 0) {
      seen.push_back(std::move(strides));
      others.push_back(std::move(inputs));
    }
  }
  return others;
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
