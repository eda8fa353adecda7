#pragma once

#include "kernels/code.h"

namespace cleave {

/// What ATen makes of one term.
struct TermType {
  c10::ScalarType dtype;
  Rank rank;
  c10::ScalarType computed_in = dtype;  ///< What its operands are converted to.
};

/// One for each term, or nothing if the kernels lack one of them.
std::optional<std::vector<TermType>> infer_types(const Expression& expression, std::span<const TensorType> tensors);

}  // namespace cleave
