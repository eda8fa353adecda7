#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

/// Which kernels CUDA has. The answers are the same on a machine without CUDA, whose dispatcher knows none of them.
namespace cleave::cuda {

/// Whether an operator can run on CUDA, on the dtypes of these arguments. With no arguments: on any dtype.
/// An operator that decomposes into others counts as able to, so ask about those.
bool has_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments = {});

/// Whether an operator has no kernel for the host, as it is meant for CUDA. cuDNN's operators are such.
bool is_only_for_cuda(const c10::OperatorHandle& op);

/// Whether a custom operator has one kernel for all devices, so that nothing tells which of them it can really use.
bool has_only_a_generic_kernel(const c10::OperatorHandle& op);

}  // namespace cleave::cuda
