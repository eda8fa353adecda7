#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace cleave::sim {

/// The generator that a device's random operators draw from. As on CUDA, it is not the host's.
const at::Generator& generator(std::int64_t device);

/// Runs an operator on a simulated device: the CPU kernel works directly on the device's memory, and the results become
/// tensors of that device. Like a CUDA kernel, it refuses tensors from two devices.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// `copy_` to, from or on a simulated device. It is ordered among the streams' work as on CUDA.
at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking);

/// `_to_copy` for a nested tensor.
at::Tensor copy_nested(const at::Tensor& nested, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                       std::optional<at::Device> device, std::optional<bool> pinned, bool non_blocking,
                       std::optional<at::MemoryFormat> format);

/// Runs an operator as usual, unless a gradient is needed. Then it runs on host copies, where autograd can record it.
void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

}  // namespace cleave::sim
