#pragma once

#include "kernels/code.h"

namespace cleave {

/// The type that ATen would give one term of an expression.
struct TermType {
  c10::ScalarType dtype;
  Rank rank;
  c10::ScalarType computed_in = dtype;  ///< The dtype that the term's operands are converted to.
};

/// Returns the type of each term, or nullopt if the kernels do not support some term with these input types.
std::optional<std::vector<TermType>> infer_types(const Expression& expression, std::span<const TensorType> tensors);

}  // namespace cleave
