#pragma once

#include <optional>

#include "analysis/sizing.h"
#include "transform/fuse/recipe.h"

namespace cleave {

/// A node as a step of a recipe, if its inputs are of kinds that a recipe has. `operand` gives those that are tensors
/// or numbers and no literals.
std::optional<Recipe::Step> step_of(jit::Node* node, const std::function<Recipe::Operand(jit::Value*)>& operand);

/// What a task may be fused with.
struct Member {
  bool is_norm = false;
  /// The norm of the pattern that it is part of, or none. It joins only members with the same.
  TaskId pattern = kNone<TaskId>;
  std::set<std::vector<std::int64_t>> shapes{};  ///< Of its result, in the example's call.
  Bytes bytes = 0;
};

/// The elementwise operators that the kernels have for the example's dtypes, and the members of norm patterns.
IdVector<TaskId, std::optional<Member>> find_members(const Analysis& analysis, const SizedGraph& sized);

}  // namespace cleave
