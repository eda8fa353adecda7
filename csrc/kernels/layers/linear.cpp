// Products with a weight: linear, addmm and mm.

#include "kernels/layers/layer.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {

std::optional<Tensors> run_linear(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const bool is_linear = operands.name() == "linear";
  const bool is_addmm = operands.name() == "addmm";
  at::Tensor input = operands.tensor(is_addmm ? 1 : 0);
  const at::Tensor& weight = operands.tensor(is_addmm ? 2 : 1);
  const at::Tensor bias = is_linear || is_addmm ? operands.tensor(is_addmm ? 0 : 2) : at::Tensor();
  if (!suits_layers(input) || !suits_layers(weight) || weight.dim() != 2 ||
      input.scalar_type() != weight.scalar_type() || input.size(-1) != weight.size(is_linear ? 1 : 0) ||
      (!is_linear && operands.name() != "matmul" && input.dim() != 2) ||
      (is_addmm && (operands.number(3) != 1 || operands.number(4) != 1))) {
    return std::nullopt;
  }
  const std::int64_t rows = input.numel() / input.size(-1);
  const bool is_thin = weight.size(is_linear ? 0 : 1) < kFewestColumns && rows > 16 * kFewRows;
  if (is_thin || is_left_to_aten(input.scalar_type(), rows)) {
    return std::nullopt;
  }
  c10::DimVector sizes(input.sizes());
  sizes.back() = weight.size(is_linear ? 0 : 1);
  at::Tensor result;
  std::optional<Epilogue> epilogue = call.into_rows(sizes, input.scalar_type(), result);
  if (!epilogue || !call.add_bias_and_norm(bias, result, result.dim() - 1, *epilogue)) {
    return std::nullopt;
  }
  std::shared_ptr<const Tensors> packed;
  const RightSide right = weight_side(weight, is_linear, rows, call.routines(), packed);
  if (!packed && input.scalar_type() == c10::kFloat && rows > kFewRows && right.matrix.depth_stride != 1) {
    // A weight that keeps changing has no packed copy. If its terms are not adjacent, ATen packs it more quickly.
    return std::nullopt;
  }
  multiply(rows_of(input), right, *epilogue, call.routines());
  return Tensors{std::move(result)};
}

}  // namespace cleave::layers
