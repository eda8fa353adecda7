#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

namespace cleave {

/// Which tensors stay in the mapped file. Constants belong to a module's code, which a split shares with its original.
/// So use kAttributes, which copies the constants into memory, when the split outlives the call that maps the file.
enum class Mapping : std::uint8_t { kAll, kAttributes };

/// Loads a TorchScript file, with the weights that land on the host mapped rather than read. Nothing may write to them.
/// Without a `location`, each weight goes to the device that the file gives it.
torch::jit::Module map_archive(const std::filesystem::path& path, Mapping mapping,
                               std::optional<c10::Device> location = c10::kCPU);

}  // namespace cleave
