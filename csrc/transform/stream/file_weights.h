#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/jit/api/module.h>

#include "support/mapped_ranges.h"

/// Weights that stay in the model's file. Each is an ordinary tensor on a private mapping of its own, so anyone can
/// read it or write to it, and no write reaches the file. A fetch reads the file instead, and leaves the pages alone.
namespace cleave {

/// A split that offloads weights has this attribute: the paths of its attributes with tensors that stay in the file.
inline constexpr const char* kInFileAttribute = "_cleave_in_file";

/// A flat tensor of bytes on a new mapping of the same part of the same file. Nothing if `bytes`, which is a whole
/// storage, is in no file or has been written to.
std::optional<at::Tensor> map_again(const at::Tensor& bytes, MappedRanges& ranges);

/// Where a storage starts in its file, if it came from `map_again`. Otherwise null.
const FileRange* file_range_of(const c10::StorageImpl& storage);
const FileRange* file_range_of(const at::Tensor& tensor);

/// Throws if the file of any of a module's weights has changed.
void check_files(const torch::jit::Module& module);

}  // namespace cleave
