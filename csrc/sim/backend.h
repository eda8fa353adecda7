#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace cleave::sim {

/// The generator that a device's random operators draw from. As on CUDA, it is not the host's.
const at::Generator& generator(std::int64_t device);

/// Runs an operator on simulated devices: its CPU kernel works on their memory in place, and its results become
/// theirs. Like a CUDA kernel, it refuses tensors from two devices.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace cleave::sim
