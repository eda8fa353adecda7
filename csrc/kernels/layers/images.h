#pragma once

#include "kernels/layers/epilogue.h"

namespace cleave::layers {

inline c10::DimVector channels_last_strides(c10::IntArrayRef sizes) {
  c10::DimVector strides(sizes.size(), 1);
  std::int64_t inner = sizes[1];
  for (std::size_t dim = sizes.size() - 1; dim > 1; inner *= sizes[dim--]) {
    strides[dim] = inner;
  }
  strides[0] = inner;
  return strides;
}

/// The sizes of images or of a convolution's weight. One dimension, as of a sound, becomes a single line.
/// Of three, as of a video, this gives one frame.
inline std::array<std::int64_t, 4> in_two_dimensions(c10::IntArrayRef sizes) {
  return {sizes[0], sizes[1], sizes.size() == 3 ? 1 : sizes[sizes.size() - 2], sizes.back()};
}

inline at::Tensor in_two_dimensions(const at::Tensor& images) {
  return images.dim() == 4 ? images : images.unsqueeze(2);
}

/// Whether a tensor is a batch of images that `pixels_of` need not copy.
bool has_dense_pixels(const at::Tensor& images);

/// A batch of images as floats with adjacent channels. `images` is replaced by a copy if it is not one, or if it is to
/// get a border of zeros.
Pixels pixels_of(at::Tensor& images, const LayerRoutines& routines, std::array<std::int64_t, 2> border = {0, 0});

/// Calls `compute` for blocks of whole lines that cover a result, on several threads if `work_per_element` is worth it.
void by_lines(const at::Tensor& result, double work_per_element, c10::function_ref<void(Lines, const Block&)> compute);

/// The side of the tiles in which Winograd's algorithm runs a convolution with these weights, or 0 if it does not.
std::int64_t winograd_side(c10::IntArrayRef weight_sizes, const Window& window, std::int64_t groups);

at::Tensor pack_for_winograd(const at::Tensor& weight, std::int64_t side, const LayerRoutines& routines);

/// Returns false if the input has a NaN or an infinity, which has then spread over all of its tile.
bool convolve_by_winograd(const Pixels& input, const Window& window, std::int64_t side, const float* packed,
                          c10::IntArrayRef result_sizes, const Epilogue& epilogue, const LayerRoutines& routines);

}  // namespace cleave::layers
