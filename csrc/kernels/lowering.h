#pragma once

#include "kernels/expression.h"
#include "kernels/recipe.h"

namespace cleave {

/// Nothing, if the kernels lack one of the operators in the form that it has.
std::optional<Expression> lower(const Recipe& recipe);

/// Whether an operator, named as in a recipe, overwrites its first operand.
bool is_in_place(std::string_view op);

}  // namespace cleave
