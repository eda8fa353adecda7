#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

#include "ir/program.h"
#include "support/files.h"

namespace cleave {

/// Writes a module to a temporary file, which appears at `path` when the caller commits it. Simulated devices are
/// written as `privateuseone:N`, PyTorch's own name for their backend: its loader parses each location even under
/// `map_location`, and knows `sim` only with Cleave loaded.
std::unique_ptr<AtomicFile> draft_module(const torch::jit::Module& module, const std::filesystem::path& path);

/// Returns a module for saving, with the same weights and state, in which submodules whose classes would be saved as
/// the same code share one class. Tracing makes a class for each submodule, and many classes are slow to save.
///
/// Returns `module` itself if some code could tell the difference: where a module is behind an interface, in a
/// container, or passed on as a value, as it is to a hook.
jit::Module share_classes(const jit::Module& module);

}  // namespace cleave
