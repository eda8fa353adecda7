#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

/// The files that `_extra_files` puts into a TorchScript file, such as labels. A loaded module carries them in an
/// attribute, so every module that is made from it has them too.
namespace cleave {

void attach_extra_files(torch::jit::Module& module, const std::filesystem::path& path);

/// Takes them off a copy of a module that is about to be saved.
torch::jit::ExtraFilesMap detach_extra_files(torch::jit::Module& module);

}  // namespace cleave
