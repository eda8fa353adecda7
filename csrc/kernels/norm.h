#pragma once

#include <memory>

#include "kernels/kernel.h"

namespace cleave {

/// A layer norm or a group norm, fused with an addition before it or a gate (sigmoid, SiLU, product) after it. It takes
/// a few rows at a time through all its passes, so that every pass but the first reads from the cache.
class NormKernel {
 public:
  /// Returns null unless the norm's input is a tensor or the sum of two, and the terms after it are a gate on the
  /// norm's input and result. The outputs must be the last term, optionally preceded by the sum.
  static std::unique_ptr<NormKernel> make(const Expression& expression);

  /// Like `run_elementwise`, but also returns nullopt unless the tensors are contiguous and of one dtype.
  std::optional<Tensors> run(Arguments& arguments, const Machine& machine) const;

 private:
  struct Pass;

  NormKernel(const Expression& expression, Expression::Norm norm);
  [[nodiscard]] bool takes(const Tensors& tensors) const;

  Expression::Norm norm_;
  std::vector<std::size_t> addends_;  ///< The indices of the one or two tensors whose sum is normalised.
  bool returns_sum_;
  bool is_plain_layer_norm_;  ///< It has no gate, and so needs no interpreter for its last pass.
  Compiled sum_;
  Compiled finish_;  ///< The last pass, from the norm's input and its statistics to the result.
};

}  // namespace cleave
