#pragma once

#include <optional>

#include "frontend/sizing.h"
#include "transform/fuse/recipes.h"

namespace cleave {

/// A task that can be fused, with the facts that decide which others it may join.
struct Member {
  enum class Role : std::uint8_t {
    kElementwise,
    kNorm,
    kLayer,  ///< In the head or the chain of a layer. See kernels/layers/layer.h.
    kKept,   ///< It depends only on weights, and is computed once.
  };

  Role role = Role::kElementwise;
  bool is_worth_a_group = false;  ///< Even if it joins nothing.
  // Two members join only if these fields are equal, and both or neither are kept.
  TaskId pattern = kNone<TaskId>;    ///< The norm or the first task of the layer that it goes with, or none.
  std::size_t constraint_class = 0;  ///< Keeps apart tasks with different constraints.
  std::set<std::vector<std::int64_t>>
      shapes{};  ///< Of its result, in the example's call. Empty where that is no matter.
};

using Members = IdVector<TaskId, std::optional<Member>>;

/// What the caller lets fusion do with a task.
struct Permit {
  bool may_fuse = true;
  /// It may be in a layer, or be kept. Such groups round in their own way, and hold memory between calls.
  bool may_pack = false;
  std::size_t constraint_class = 0;
};

using Permits = IdVector<TaskId, Permit>;

/// What depends only on weights, the layers, the members of norm patterns, and the other elementwise operators that
/// the kernels have for the example's dtypes.
Members find_members(const Analysis& analysis, const Model& sized, const Permits& permits);

/// The node as an operation, if its effects and aliases let it be in a group, whatever its tensors are.
std::optional<Recipe::Operation> as_operation_of_a_group(const MethodAnalysis& method, jit::Node* node);

/// Whether a member takes no host scalar (a traced model's number), which a group on another device could not read.
bool can_leave_the_host(const Effects& effects, const jit::Node* node);

}  // namespace cleave
