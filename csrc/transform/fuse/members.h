#pragma once

#include <optional>

#include "frontend/sizing.h"
#include "kernels/recipe.h"

namespace cleave {

/// A node as a operation of a recipe, if its inputs are of kinds that a recipe has. `operand` gives those that are tensors
/// or numbers and no literals.
std::optional<Recipe::Operation> operation_of(jit::Node* node, const std::function<Recipe::Operand(jit::Value*)>& operand);

/// What a task may be fused with.
struct Member {
  bool is_norm = false;
  // It joins only members that have these three in common with it.
  TaskId pattern = kNone<TaskId>;                ///< The norm of the pattern that it is part of, or none.
  std::size_t realm = 0;                         ///< For the caller to keep members apart.
  std::set<std::vector<std::int64_t>> shapes{};  ///< Of its result, in the example's call.
  Bytes bytes = 0;
};

using Members = IdVector<TaskId, std::optional<Member>>;

/// The elementwise operators that the kernels have for the example's dtypes, and the members of norm patterns.
Members find_members(const Analysis& analysis, const SizedGraph& sized);

/// Those nodes of a plan's groups that can be fused, with a realm for each group.
Members members_of(const Analysis& analysis, const std::vector<FusedGroup>& groups);

/// Whether a member can be fused in a split, where a group leaves the numbers of a traced model on the host.
bool can_leave_the_host(const Effects& effects, const jit::Node* node);

}  // namespace cleave
