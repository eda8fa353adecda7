#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <optional>

namespace cleave {

/// Whether a file starts as a TorchScript file does, as opposed to text.
bool is_archive(const std::filesystem::path& path);

/// Loads a TorchScript file. Throws a short error that says what the file is instead, or what it lacks.
torch::jit::Module read_module(const std::filesystem::path& path, std::optional<c10::Device> map_location);

/// Whether a TorchScript file has tensors on simulated devices. False if it cannot be read.
bool uses_simulated_devices(const std::filesystem::path& path);

/// Saves a module atomically. Simulated devices are written as `privateuseone:N`, PyTorch's own name for their slot:
/// its loader parses each location even under `map_location`, and knows `sim` only with Cleave loaded.
void write_module(const torch::jit::Module& module, const std::filesystem::path& path);

}  // namespace cleave
