// Pooling, and means over whole images, for images whose channels are adjacent in memory.

#include <c10/util/strides.h>

#include <algorithm>

#include "kernels/layers/images.h"
#include "kernels/layers/layer.h"
#include "kernels/layouts.h"

namespace cleave::layers {
namespace {

/// The window of `max_pool2d` or `avg_pool2d`. Nullopt where ATen would raise.
std::optional<Window> sliding_window(const Operands& operands, c10::IntArrayRef sizes) {
  const bool is_maximum = operands.name() == "max_pool2d";
  const auto size = operands.pair(1);
  const auto stride = operands.integers(2).empty() ? size : operands.pair(2);
  const auto padding = operands.pair(3);
  const bool rounds_up = operands.number(is_maximum ? 5 : 4) != 0;
  if (!size || !stride || !padding ||
      (is_maximum ? operands.pair(4) != std::array<std::int64_t, 2>{1, 1} : !operands.is_none(6))) {
    return std::nullopt;
  }
  Window window{*size, *stride, *padding};
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t step = stride->at(axis);
    const std::int64_t border = padding->at(axis);
    const std::int64_t spare = sizes[2 + axis] + (2 * border) - size->at(axis);
    if (size->at(axis) < 1 || step < 1 || border < 0 || 2 * border > size->at(axis) || spare < 0) {
      return std::nullopt;
    }
    const std::int64_t last = (spare + (rounds_up ? step - 1 : 0)) / step;
    window.result.at(axis) = last * step >= sizes[2 + axis] + border ? last : last + 1;  // None starts past the image.
  }
  return window;
}

bool covers_whole_images(const Operands& operands) {
  if (operands.name() == "adaptive_avg_pool2d") {
    return operands.integers(1) == c10::DimVector{1, 1};
  }
  c10::DimVector dims = operands.integers(1);
  for (std::int64_t& dim : dims) {
    dim += dim < 0 ? 4 : 0;
  }
  std::ranges::sort(dims);
  return dims == c10::DimVector{2, 3} && operands.is_none(3);
}

at::Tensor pooled(at::Tensor input, const Window& window, Pooling pooling, const LayerRoutines& routines) {
  const std::int64_t channels = input.size(1);
  const std::array sizes{input.size(0), channels, window.result[0], window.result[1]};
  at::Tensor result = allocate(sizes, channels_last_strides(sizes), c10::kFloat, c10::kCPU);
  const Pixels pixels = pixels_of(input, routines);
  auto* const data = result.mutable_data_ptr<float>();
  by_lines(result, 8.0 * static_cast<double>(window.size[0] * window.size[1]), [&](Lines lines, const Block& block) {
    routines.pool(pixels, window, pooling, lines, {data + (block.row * channels), channels});
  });
  return result;
}

}  // namespace

std::optional<Tensors> run_pooling(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(0);
  if (!suits_layers(input) || !has_dense_pixels(input) ||
      input.suggest_memory_format() != c10::MemoryFormat::ChannelsLast) {
    return std::nullopt;
  }
  at::Tensor result;
  if (operands.name() == "max_pool2d" || operands.name() == "avg_pool2d") {
    const std::optional<Window> window = sliding_window(operands, input.sizes());
    if (!window || (!is_turned(input) && (input.size(1) == 1 || window->result[0] * window->result[1] == 1))) {
      return std::nullopt;
    }
    const Pooling mean = operands.number(5) == 0 ? Pooling::kMean : Pooling::kMeanWithPadding;
    result = pooled(input, *window, operands.name() == "max_pool2d" ? Pooling::kMaximum : mean, call.routines());
  } else if (covers_whole_images(operands)) {  // Line by line first, which threads can share.
    const std::int64_t height = input.size(2);
    result = pooled(input, {.size = {1, input.size(3)}, .result = {height, 1}}, Pooling::kMean, call.routines());
    result = pooled(result, {.size = {height, 1}, .result = {1, 1}}, Pooling::kMean, call.routines());
  } else {
    return std::nullopt;
  }
  if (operands.name() == "mean") {
    result.unsafeGetTensorImpl()->set_sizes_contiguous(
        c10::DimVector(result.sizes().slice(0, operands.number(2) == 0 ? 2 : 4)));
  }
  return Tensors{std::move(result)};
}

}  // namespace cleave::layers
