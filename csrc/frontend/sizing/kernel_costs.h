#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "support/ids.h"

namespace cleave {

struct KernelCost {
  Bytes hidden = 0;  ///< Temporaries that the kernel allocates inside itself, out of the dispatcher's sight.
  double flops = 0;
};

/// Estimates the cost of one operator call from its arguments and results. Zero for an operator with no rule.
KernelCost kernel_cost(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
                       const torch::jit::Stack& results);

/// Whether `kernel_cost` has a rule for the operator. The temporaries of the others are found by a trial.
bool has_cost_rule(const c10::OperatorHandle& op);

/// What CUDA needs for a call beyond `hidden`: cuDNN's copy of a recurrent layer's weights, and the scores of attention
/// for which it has no fused kernel.
Bytes cuda_temporaries(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace cleave
