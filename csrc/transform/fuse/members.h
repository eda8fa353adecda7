#pragma once

#include <optional>

#include "frontend/sizing.h"
#include "kernels/recipe.h"

namespace cleave {

/// A node as a operation of a recipe, if its inputs are of kinds that a recipe has. `operand` gives those that are
/// tensors or numbers and no literals.
std::optional<Recipe::Operation> operation_of(jit::Node* node,
                                              const std::function<Recipe::Operand(jit::Value*)>& operand);

/// What a task may be fused with.
struct Member {
  bool is_norm = false;
  // It joins only members that have these three in common with it.
  TaskId pattern = kNone<TaskId>;                ///< The norm of the pattern that it is part of, or none.
  std::size_t constraint_class = 0;              ///< For the caller to keep members apart.
  std::set<std::vector<std::int64_t>> shapes{};  ///< Of its result, in the example's call.
};

using Members = IdVector<TaskId, std::optional<Member>>;

/// The elementwise operators that the kernels have for the example's dtypes, and the members of norm patterns.
Members find_members(const Analysis& analysis, const Model& sized);

/// Whether an operator's form and its aliases let it be in a group of a split, whatever its tensors are.
bool can_be_fused(const MethodAnalysis& method, jit::Node* node);

/// Whether a member can be fused in a split, where a group leaves the numbers of a traced model on the host.
bool can_leave_the_host(const Effects& effects, const jit::Node* node);

}  // namespace cleave
