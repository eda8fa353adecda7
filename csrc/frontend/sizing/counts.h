#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "frontend/analysis.h"

/// A count is a size that depends on data: how many elements `nonzero`, a mask, `unique` or NMS selects.
namespace cleave {

/// The count to size such a kernel for: `share` of all the elements, or of `bound` if that is less.
struct CountChoice {
  std::optional<std::int64_t> bound{};
  double share = 1;

  [[nodiscard]] std::int64_t of(std::int64_t elements) const {
    return static_cast<std::int64_t>(share * static_cast<double>(std::min(elements, bound.value_or(elements))));
  }
};

/// If the kernel has a count, replaces its arguments with the results of selecting the first elements, and returns how
/// many. The results are meta tensors if the arguments are. Otherwise they hold valid indices, so the model can go on.
std::optional<std::int64_t> select_first(const c10::OperatorHandle& op, torch::jit::Stack& stack, CountChoice choice);

/// Whether a kernel asks if a mask selects anything, or how much: `mask.any()` or `mask.sum()`.
bool tests_a_mask(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

/// The bound on a node's count, or on the number that it reads from a tensor: the lower of what the config's `bounds`
/// state, and what the model asserts right after the node.
std::optional<std::int64_t> bound_of(const Analysis& analysis, const jit::Node* node);

}  // namespace cleave
