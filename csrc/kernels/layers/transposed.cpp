// Transposed convolutions. One product gives what each input pixel adds to each place of its window, its *shares*.
// Each line of the result then sums the shares that fall on it.

#include <algorithm>

#include "kernels/layers/convolution.h"
#include "kernels/layers/images.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {
namespace {

/// `shares` is indexed by the input's line and column, the window's line and column, and the result's channel.
void sum_line(const float* shares, const Pixels& input, const Convolution& convolution, std::int64_t line, float* sums,
              std::int64_t stride, const LayerRoutines& routines) {
  const Window& window = convolution.window;
  const std::int64_t channels = convolution.result_sizes[1];
  const std::int64_t per_pixel = window.size[0] * window.size[1] * channels;
  const std::int64_t step = window.stride[1];
  for (std::int64_t column = 0; column < window.result[1]; ++column) {
    std::fill_n(sums + (column * stride), channels, 0.0F);
  }
  for (std::int64_t y = 0; y < window.size[0]; ++y) {
    const std::int64_t reached = line + window.padding[0] - (y * window.dilation[0]);
    if (reached < 0 || reached % window.stride[0] != 0 || reached / window.stride[0] >= input.height) {
      continue;
    }
    for (std::int64_t x = 0; x < window.size[1]; ++x) {
      // Column `c` of the input falls on column `c * step + shift` of the result.
      const std::int64_t shift = (x * window.dilation[1]) - window.padding[1];
      const std::int64_t first = shift < 0 ? (step - 1 - shift) / step : 0;
      const std::int64_t end = std::min(input.width, (window.result[1] - shift + step - 1) / step);
      if (first < end) {
        const std::int64_t pixel = (reached / window.stride[0] * input.width) + first;
        const float* const from = shares + (pixel * per_pixel) + (((y * window.size[1]) + x) * channels);
        float* const to = sums + (((first * step) + shift) * stride);
        routines.store_rows({from, per_pixel, end - first, channels},
                            {.data = to, .stride = step * stride, .residual = to, .residual_stride = step * stride});
      }
    }
  }
}

}  // namespace

bool convolve_transposed(at::Tensor input, const at::Tensor& weight, const Convolution& convolution,
                         const at::Tensor& result, const Epilogue& epilogue, const LayerRoutines& routines) {
  const std::int64_t depth = weight.size(0);
  const std::int64_t columns = weight.numel() / depth;
  const at::Tensor packed = kept_as(kTransposedForm, weight, routines, [&] {
    at::Tensor panels = allocate_packed(packed_size(depth, columns));
    const at::Tensor matrix = weight.movedim(1, -1).reshape({depth, columns});
    routines.pack(matrix_in(matrix, /*transposed=*/false), panels.mutable_data_ptr<float>());
    return panels;
  });
  if (!packed.defined()) {
    return false;
  }
  const Pixels pixels = pixels_of(input, routines);
  const at::Tensor shares = allocate({pixels.height * pixels.width, columns}, {columns, 1}, c10::kFloat, c10::kCPU);
  auto* const data = shares.mutable_data_ptr<float>();
  const std::int64_t height = result.size(2);
  const std::int64_t width = result.size(3);
  for (std::int64_t image = 0; image < result.size(0); ++image) {
    LeftSide left{pixels.data + (image * pixels.image_stride),
                  {pixels.height, pixels.width},
                  {pixels.line_stride, pixels.pixel_stride},
                  {}};
    add_stretch(left.stretches, 0, depth);
    multiply(left, {{.depth = depth, .columns = columns}, packed.const_data_ptr<float>()}, Epilogue({data, columns}),
             routines);
    share_work(height, threads_for(8.0 * static_cast<double>(shares.numel())), [&](std::int64_t line) {
      const Block block{((image * height) + line) * width, width, 0, result.size(1)};
      epilogue.run(block, [&](const Store& store) {
        sum_line(data, pixels, convolution, line, store.data, store.stride, routines);
        routines.store_rows({store.data, store.stride, block.rows, block.columns}, store);
      });
    });
  }
  return true;
}

}  // namespace cleave::layers
