#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

/// Reads the extra files (`_extra_files` of torch.jit.save, such as labels) from the archive at `path` into an
/// attribute of `module`, so that every module made from it has them too.
namespace cleave {

void attach_extra_files(torch::jit::Module& module, const std::filesystem::path& path);

torch::jit::ExtraFilesMap extra_files_of(const torch::jit::Module& module);

/// Returns the extra files and clears the attribute. Call it on a copy of a module that is about to be saved.
torch::jit::ExtraFilesMap detach_extra_files(torch::jit::Module& module);

}  // namespace cleave
