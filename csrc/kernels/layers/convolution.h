#pragma once

#include "kernels/layers/layer.h"

namespace cleave::layers {

struct Convolution {
  Window window;
  std::int64_t groups;
  std::array<std::int64_t, 4> weight_sizes;  ///< In two dimensions, as is `result_sizes`.
  std::array<std::int64_t, 4> result_sizes;
  bool is_transposed;
  /// In three dimensions, how the window goes from frame to frame, as its second axis. The sizes above are one frame's.
  std::optional<Window> through_frames{};
};

/// Nullopt unless the operands are those of a convolution that has a kernel here, and that ATen would run.
std::optional<Convolution> convolution_of(const Operands& operands, c10::IntArrayRef input_sizes,
                                          c10::IntArrayRef weight_sizes);

/// The floats that its packed weights take.
std::int64_t packed_size(const Convolution& convolution);

/// Returns false if no packed copy of the weight can be kept. `input` and `result` are in two dimensions.
bool convolve_transposed(at::Tensor input, const at::Tensor& weight, const Convolution& convolution,
                         const at::Tensor& result, const Epilogue& epilogue, const LayerRoutines& routines);

/// The same for three dimensions.
bool convolve_volumes(const at::Tensor& input, const at::Tensor& weight, const Convolution& convolution,
                      const Epilogue& epilogue, const LayerRoutines& routines);

}  // namespace cleave::layers
