#pragma once

#include "kernels/expression.h"
#include "kernels/recipe.h"

namespace cleave {

/// Translates a recipe into an expression. Returns nullopt if the kernels lack an operator, or one of its options.
std::optional<Expression> lower(const Recipe& recipe);

/// Whether an operator, named as in a recipe, overwrites its first operand.
bool is_in_place(std::string_view op);

}  // namespace cleave
