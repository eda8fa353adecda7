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

/// One matrix for each group, with a term for each place in the window and each channel.
at::Tensor pack_windows(const at::Tensor& weight, std::int64_t groups, const LayerRoutines& routines);

/// The forms in which a convolution's weight is packed. That of `pack_windows` is the number of groups.
inline constexpr std::int64_t kWinogradForm = 0;
inline constexpr std::int64_t kDepthwiseForm = -1;
inline constexpr std::int64_t kTransposedForm = -2;

/// What `pack` made of the weight in this form. Undefined if no packed copy can be kept.
at::Tensor kept_as(std::int64_t form, const at::Tensor& weight, const LayerRoutines& routines,
                   c10::function_ref<at::Tensor()> pack);

/// Returns false if no packed copy of the weight can be kept. `input` and `result` are in two dimensions.
bool convolve_transposed(at::Tensor input, const at::Tensor& weight, const Convolution& convolution,
                         const at::Tensor& result, const Epilogue& epilogue, const LayerRoutines& routines);

/// The same for three dimensions.
bool convolve_volumes(const at::Tensor& input, const at::Tensor& weight, const Convolution& convolution,
                      const Epilogue& epilogue, const LayerRoutines& routines);

}  // namespace cleave::layers
