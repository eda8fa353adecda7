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

}  // namespace cleave
