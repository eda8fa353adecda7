#pragma once

#include <map>
#include <optional>

#include "ir/program.h"
#include "kernels/recipe.h"

namespace cleave {

/// A node as an operation of a recipe, or nothing if a recipe cannot express one of its inputs. Its operands that are
/// no literals have their kinds, and no indices.
std::optional<Recipe::Operation> operation_of(jit::Node* node);

/// The recipe, inputs and outputs of the fused operator that replaces a group.
struct GroupCall {
  Recipe recipe;
  std::map<Recipe::Operand::Kind, std::vector<jit::Value*>> inputs;
  std::vector<jit::Value*> outputs;  ///< The results that are used outside the group, or not used at all.
};

GroupCall call_of(const std::vector<jit::Node*>& nodes);

/// The node that takes a value: its user, or the operator whose argument list that is.
jit::Node* reader_of(const jit::Use& use);

}  // namespace cleave
