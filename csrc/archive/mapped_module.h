#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

namespace cleave {

/// Which tensors stay in the file. Constants live on in a module's code, which a split shares with its original, so
/// they are read where that split outlives the call.
enum class Mapping : std::uint8_t { kAll, kAttributes };

/// A TorchScript file's module on the host, with its weights left in the file. Nothing may write to them.
torch::jit::Module map_archive(const std::filesystem::path& path, Mapping mapping);

}  // namespace cleave
