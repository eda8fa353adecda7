#pragma once

#include <memory>

#include "kernels/kernel.h"

namespace cleave {

/// A layer norm or a group norm, with the sum before it or the gate after it. It takes a few rows at a time through
/// all its passes, so that only the first pass reads memory.
class NormKernel {
 public:
  /// Null unless the norm's input is a tensor or the sum of two, and the terms after it need only the norm's input and
  /// result. The outputs are the last term, and before it perhaps the sum.
  static std::unique_ptr<NormKernel> make(const Expression& expression);

  /// As `run_elementwise`. The tensors must also be contiguous, and of one dtype.
  std::optional<Tensors> run(Arguments& arguments, const Machine& machine) const;

 private:
  struct Pass;

  NormKernel(const Expression& expression, Expression::Norm norm);
  [[nodiscard]] bool takes(const Tensors& tensors) const;

  Expression::Norm norm_;
  std::vector<std::size_t> addends_;  ///< One or two of the tensors.
  bool returns_sum_;
  bool is_plain_layer_norm_;  ///< It has no gate, and so needs no interpreter for its last pass.
  Compiled sum_;
  Compiled finish_;  ///< From the norm's input and its statistics to the result.
};

}  // namespace cleave
