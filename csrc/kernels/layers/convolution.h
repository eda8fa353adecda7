#pragma once

#include "kernels/layers/layer.h"

namespace cleave::layers {

struct Convolution {
  Window window;
  std::int64_t groups;
};

/// Nullopt unless the operands are those of a 2-D convolution that is not transposed, and that ATen would run.
std::optional<Convolution> convolution_of(const Operands& operands, c10::IntArrayRef input_sizes,
                                          c10::IntArrayRef weight_sizes);

/// The floats that its packed weights take.
std::int64_t packed_size(const Convolution& convolution, c10::IntArrayRef weight_sizes);

}  // namespace cleave::layers
