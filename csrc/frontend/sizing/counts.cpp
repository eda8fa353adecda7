#include "frontend/sizing/counts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index.h>

#include <algorithm>

#include "ir/node_kinds.h"

namespace cleave {
namespace {

using torch::jit::Stack;
using Indices = c10::List<std::optional<at::Tensor>>;

/// What `nonzero` gives if the first `count` elements are set. Its kernels store the result column by column.
at::Tensor first_positions(const at::Tensor& input, std::int64_t count) {
  const at::Tensor columns = at::empty({input.dim(), count}, input.options().dtype(at::kLong));
  if (!input.is_meta() && count > 0) {
    at::Tensor rest = at::arange(count, at::kLong);
    for (std::int64_t axis = input.dim() - 1; axis >= 0; --axis) {
      columns[axis].copy_(rest.remainder(input.size(axis)));
      rest = rest.floor_divide(input.size(axis));
    }
  }
  return columns.t();
}

bool is_mask(const c10::IValue& index) {
  return index.isTensor() && index.toTensor().defined() && index.toTensor().dim() > 0 &&
         (index.toTensor().scalar_type() == at::kBool || index.toTensor().scalar_type() == at::kByte);
}

/// Replaces the masks among `indices` with the positions of their first elements. Nothing, if there is no mask.
std::optional<std::int64_t> replace_masks(c10::IValue& indices, CountChoice choice) {
  std::optional<std::int64_t> count;  // Several masks must select equally many.
  for (const c10::IValue& index : indices.toListRef()) {
    if (is_mask(index)) {
      count = std::min(count.value_or(INT64_MAX), choice.of(index.toTensor().numel()));
    }
  }
  if (!count) {
    return std::nullopt;
  }
  Indices positions;
  for (const c10::IValue& index : indices.toListRef()) {
    if (!is_mask(index)) {
      positions.push_back(index.toOptional<at::Tensor>());
      continue;
    }
    for (const at::Tensor& column : first_positions(index.toTensor(), *count).unbind(1)) {
      positions.push_back(column);
    }
  }
  indices = positions;
  return count;
}

at::Tensor first_selected(const at::Tensor& input, const at::Tensor& mask, CountChoice choice) {
  const at::Tensor all = input.expand(at::infer_size(input.sizes(), mask.sizes()));
  const std::int64_t count = choice.of(all.numel());
  return input.is_meta() ? at::empty({count}, input.options()) : all.flatten().narrow(0, 0, count).clone();
}

/// Whether the model raises if this condition has this value.
bool raises_if(const jit::Value* condition, bool value) {
  return std::ranges::any_of(condition->uses(), [&](const jit::Use& use) {
    if (use.user->owningBlock() != condition->node()->owningBlock()) {
      return false;
    }
    if (use.user->kind() == aten::__not__) {
      return raises_if(use.user->output(), !value);
    }
    if (use.user->kind() != prim::If) {
      return false;
    }
    const auto nodes = use.user->blocks()[value ? 0 : 1]->nodes();
    return std::any_of(nodes.begin(), nodes.end(), [](auto* node) { return node->kind() == prim::RaiseException; });
  });
}

/// Whether a node's count, if it has one, is its result or that result's first size.
bool has_its_count_first(const jit::Node* node) {
  if (node->kind() == aten::index) {
    return node->input(1)->node()->kind() == prim::ListConstruct && node->input(1)->node()->inputs().size() == 1;
  }
  constexpr std::array kNames{"nonzero",          "argwhere", "masked_select", "_unique2",
                              "torchvision::nms", "item",     "Int",           "IntImplicit"};
  return std::ranges::count(kNames, short_name(node)) > 0;
}

/// The most that the model lets a number be, or the first size of a tensor.
std::int64_t asserted_bound(const jit::Value* value) {
  std::int64_t bound = INT64_MAX;
  for (const auto& [user, offset] : value->uses()) {
    if (user->owningBlock() != value->node()->owningBlock() || offset != 0) {
      continue;
    }
    const std::string_view name = short_name(user);
    const c10::IValue other =
        user->inputs().size() == 2 ? jit::toIValue(user->input(1)).value_or(c10::IValue()) : c10::IValue();
    const bool is_first_size = (name == "size" || name == "sym_size") && other.isInt() && other.toInt() == 0;
    if (is_first_size || name == "len" || name == "numel" || name == "Int") {
      bound = std::min(bound, asserted_bound(user->output()));
    } else if (other.isInt() && (name == "le" || name == "gt") && raises_if(user->output(), name == "gt")) {
      bound = std::min(bound, other.toInt());
    } else if (other.isInt() && (name == "lt" || name == "ge") && raises_if(user->output(), name == "ge")) {
      bound = std::min(bound, other.toInt() - 1);
    }
  }
  return bound;
}

}  // namespace

std::optional<std::int64_t> select_first(const c10::OperatorHandle& op, Stack& stack, CountChoice choice) {
  if (stack.empty() || !stack[0].isTensor() || op.schema().arguments().back().is_out()) {
    return std::nullopt;
  }
  const std::string& name = op.operator_name().name;
  const at::Tensor input = stack[0].toTensor();
  if (name == "aten::nonzero") {
    stack = {first_positions(input, choice.of(input.numel()))};
  } else if (name == "aten::masked_select") {
    stack = {first_selected(input, stack[1].toTensor(), choice)};
  } else if (name == "torchvision::nms") {
    stack = {at::arange(choice.of(input.size(0)), input.options().dtype(at::kLong))};
  } else if (name == "aten::_unique2" && input.is_meta()) {  // On data, a model may loop over the values.
    const at::TensorOptions longs = input.options().dtype(at::kLong);
    const std::int64_t count = choice.of(input.numel());
    stack = {at::empty({count}, input.options()), at::empty(input.sizes(), longs), at::empty({count}, longs)};
  } else if (name == "aten::index" && stack[1].isList()) {
    const std::optional<std::int64_t> count = replace_masks(stack[1], choice);
    if (count) {
      stack = {at::index(input, stack[1].to<Indices>())};
    }
    return count;
  } else {
    if (name == "aten::_index_put_impl_" && !input.is_meta() && stack[2].toTensor().numel() != 1) {
      replace_masks(stack[1], choice);  // The values were selected by a mask too.
    }
    return std::nullopt;
  }
  return stack[0].toTensor().size(0);
}

bool tests_a_mask(const c10::OperatorHandle& op, const Stack& stack) {
  const c10::OperatorName& name = op.operator_name();
  const bool sums_all = name.name == "aten::sum" && name.overload_name == "dim_IntList" &&
                        (stack[1].isNone() || stack[1].toListRef().empty());
  return (sums_all || (name.name == "aten::any" && name.overload_name.empty())) && is_mask(stack[0]);
}

std::optional<std::int64_t> bound_of(const Analysis& analysis, const jit::Node* node) {
  const Task& task = analysis.graph.tasks[analysis.task_of.at(node)];
  std::int64_t stated = INT64_MAX;
  for (const auto& [name, bound] : analysis.options.bounds) {  // A path sorts after its parents, so the innermost wins.
    if (name == task.module || is_under(task.module, name)) {
      stated = bound;
    }
  }
  if (const auto own = analysis.options.bounds.find(task.name); own != analysis.options.bounds.end()) {
    stated = own->second;
  }
  const std::int64_t bound = std::min(stated, has_its_count_first(node) ? asserted_bound(node->output(0)) : INT64_MAX);
  return bound == INT64_MAX || bound < 0 ? std::nullopt : std::optional(bound);
}

}  // namespace cleave
