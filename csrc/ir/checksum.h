#pragma once

#include <ATen/core/Tensor.h>

/// Checksums of a tensor's memory, from its first element to its last. They show writes that LibTorch does not know of.
/// Neither reads a tensor that is not on the host.
namespace cleave {

std::uint64_t checksum_of(const at::Tensor& tensor);

/// The checksum of 2 KiB, in pieces that are spread over the tensor. That is all of a small tensor. In a large one, it
/// shows a write to any sixteenth in one piece.
std::uint64_t spot_check_of(const at::Tensor& tensor);

}  // namespace cleave
