#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

#include "support/files.h"

namespace cleave {

/// Writes a module to a file that only has to be committed. Simulated devices are written as `privateuseone:N`,
/// PyTorch's own name for their slot: its loader parses each location even under `map_location`, and knows `sim` only
/// with Cleave loaded.
std::unique_ptr<AtomicFile> draft_module(const torch::jit::Module& module, const std::filesystem::path& path);

}  // namespace cleave
