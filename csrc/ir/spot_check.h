#pragma once

#include <ATen/core/Tensor.h>

namespace cleave {

/// A hash of 2 KiB of a tensor's memory, in pieces that are spread over it, to show writes that LibTorch does not know
/// of. That is all of a small tensor, and a part of every sixteenth of a large one. It is constant off the host.
std::size_t spot_check_of(const at::Tensor& tensor);

}  // namespace cleave
