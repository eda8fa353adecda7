#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace cleave {

/// The arithmetic of one call of a product, a convolution or a recurrent layer whose weights are quantized or packed.
/// It is counted as for the same layer in floats, with two operations for a multiply-add. Zero for other operators.
double packed_flops(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
                    const torch::jit::Stack& results);

}  // namespace cleave
