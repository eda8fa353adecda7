#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

#include "support/files.h"

namespace cleave {

/// Writes a module to a temporary file, which appears at `path` when the caller commits it. Simulated devices are
/// written as `privateuseone:N`, PyTorch's own name for their backend: its loader parses each location even under
/// `map_location`, and knows `sim` only with Cleave loaded.
std::unique_ptr<AtomicFile> draft_module(const torch::jit::Module& module, const std::filesystem::path& path);

}  // namespace cleave
