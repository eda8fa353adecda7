#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace cleave {

/// Runs an operator that only CUDA has, such as `cudnn_convolution_relu`, as the ordinary operators that give the same
/// results. So it can be sized on any machine. Returns false, and leaves `stack` alone, if it knows no equivalent.
bool run_cuda_equivalent(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace cleave
