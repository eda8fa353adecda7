#include "kernels/layers/images.h"

#include <algorithm>

#include "kernels/layers/matrices.h"

namespace cleave::layers {

bool has_dense_pixels(const at::Tensor& images) {
  return images.dim() == 4 && images.scalar_type() == c10::kFloat && (images.stride(1) == 1 || images.size(1) == 1);
}

Pixels pixels_of(at::Tensor& images, const LayerRoutines& routines, std::array<std::int64_t, 2> border) {
  const std::int64_t channels = images.size(1);
  const std::int64_t height = images.size(2) + (2 * border[0]);
  const std::int64_t width = images.size(3) + (2 * border[1]);
  if (!has_dense_pixels(images) || border[0] > 0 || border[1] > 0) {
    const std::int64_t line_size = width * channels;
    const at::Tensor copy = allocate({images.size(0), channels, height, width},
                                     {height * line_size, 1, line_size, channels}, c10::kFloat, c10::kCPU);
    auto* const lines = copy.mutable_data_ptr<float>();
    // A line of an image is a matrix with a row for each pixel.
    const Matrix first{images.const_data_ptr(), images.scalar_type(), images.size(3), channels,
                       images.stride(3),        images.stride(1)};
    share_work(images.size(0) * height, threads_for(8.0 * static_cast<double>(copy.numel())), [&](std::int64_t line) {
      float* const to = lines + (line * line_size);
      const std::int64_t y = (line % height) - border[0];
      if (y < 0 || y >= images.size(2)) {
        std::fill_n(to, line_size, 0.0F);
        return;
      }
      const std::int64_t margin = border[1] * channels;
      std::fill_n(to, margin, 0.0F);
      std::fill_n(to + line_size - margin, margin, 0.0F);
      Matrix from = first;
      from.data = static_cast<const char*>(first.data) +
                  (((line / height * images.stride(0)) + (y * images.stride(2))) * images.element_size());
      routines.copy_rows(from, to + margin);
    });
    images = copy;
  }
  return {
      images.const_data_ptr<float>(), height, width, channels, images.stride(0), images.stride(2), images.stride(3)};
}

void by_lines(const at::Tensor& result, double work_per_element, c10::function_ref<void(Lines, const Block&)> compute) {
  constexpr std::int64_t kBlockFloats = 8 << 10;
  const std::int64_t lines = result.size(0) * result.size(2);
  const std::int64_t width = result.size(3);
  const std::int64_t threads = threads_for(work_per_element * static_cast<double>(result.numel()));
  const std::int64_t blocks = std::min(round_up((result.numel() / kBlockFloats) + 1, threads), lines);
  share_work(blocks, threads, [&](std::int64_t item) {
    const Lines own{lines * item / blocks, lines * (item + 1) / blocks};
    compute(own, {own.first * width, (own.end - own.first) * width, 0, result.size(1)});
  });
}

}  // namespace cleave::layers
