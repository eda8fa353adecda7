#pragma once

#include <cleave/plan.h>
#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <optional>

#include "archive/mapped_module.h"

namespace cleave {

/// Whether a file starts as a model's file does, as opposed to text.
bool is_archive(const std::filesystem::path& path);

/// Loads a TorchScript or .pt2 file. Throws a short error that says what the file is instead, or what it lacks.
torch::jit::Module read_module(const std::filesystem::path& path, std::optional<c10::Device> map_location);

/// Like `read_module`, but leaves the weights in the file: see `map_archive`.
torch::jit::Module map_module(const std::filesystem::path& path, Mapping mapping);

/// For a placed .pt2 file: the mapped program that it was made from, and its plan. Nothing for any other model.
std::optional<std::pair<torch::jit::Module, Plan>> map_source_of_placed(const std::filesystem::path& path);

/// Whether a model's file has tensors on simulated devices. False if it cannot be read.
bool uses_simulated_devices(const std::filesystem::path& path);

/// Whether a module in a TorchScript file has an attribute of this name. False if the file cannot be read.
bool has_attribute(const std::filesystem::path& path, std::string_view name);

}  // namespace cleave
