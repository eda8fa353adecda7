#pragma once

#include <optional>

#include "frontend/sizing.h"
#include "kernels/recipe.h"

namespace cleave {

/// A node as an operation of a recipe, or nothing if a recipe cannot express one of its inputs. `operand` translates
/// each input that is a tensor or a number and not a literal.
std::optional<Recipe::Operation> operation_of(jit::Node* node,
                                              const std::function<Recipe::Operand(jit::Value*)>& operand);

/// A task that can be fused, with the facts that decide which others it may join.
struct Member {
  bool is_norm = false;
  // Two members join only if these three fields are equal.
  TaskId pattern = kNone<TaskId>;                ///< The norm of the pattern that it is part of, or none.
  std::size_t constraint_class = 0;              ///< Set by the caller, to keep apart tasks with different constraints.
  std::set<std::vector<std::int64_t>> shapes{};  ///< Of its result, in the example's call.
};

using Members = IdVector<TaskId, std::optional<Member>>;

/// The elementwise operators that the kernels have for the example's dtypes, and the members of norm patterns.
Members find_members(const Analysis& analysis, const Model& sized);

/// Whether an operator's form and its aliases let it be in a group of a split, whatever its tensors are.
bool can_be_fused(const MethodAnalysis& method, jit::Node* node);

/// Whether a member takes no host scalar (a traced model's number), which a group on another device could not read.
bool can_leave_the_host(const Effects& effects, const jit::Node* node);

}  // namespace cleave
