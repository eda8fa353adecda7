#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <optional>

#include "archive/mapped_module.h"

namespace cleave {

/// Whether a file starts as a TorchScript file does, as opposed to text.
bool is_archive(const std::filesystem::path& path);

/// Loads a TorchScript file. Throws a short error that says what the file is instead, or what it lacks.
torch::jit::Module read_module(const std::filesystem::path& path, std::optional<c10::Device> map_location);

/// Like `read_module`, but leaves the weights in the file: see `map_archive`.
torch::jit::Module map_module(const std::filesystem::path& path, Mapping mapping);

/// Whether a TorchScript file has tensors on simulated devices. False if it cannot be read.
bool uses_simulated_devices(const std::filesystem::path& path);

/// Whether a module in a TorchScript file has an attribute of this name. False if the file cannot be read.
bool has_attribute(const std::filesystem::path& path, std::string_view name);

}  // namespace cleave
