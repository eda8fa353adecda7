#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

namespace cleave {

/// Which tensors stay in the mapped file. Constants belong to a module's code, which a split shares with its original.
/// So use kAttributes, which copies the constants into memory, when the split outlives the call that maps the file.
enum class Mapping : std::uint8_t { kAll, kAttributes };

/// Loads a TorchScript file on the host, with its weights mapped rather than read. Nothing may write to them.
torch::jit::Module map_archive(const std::filesystem::path& path, Mapping mapping);

}  // namespace cleave
