// Pooling, and means over whole images, for images whose channels are adjacent in memory.

#include <c10/util/strides.h>

#include <algorithm>

#include "kernels/layers/images.h"
#include "kernels/layers/layer.h"
#include "kernels/layouts.h"

namespace cleave::layers {
namespace {

/// How a window slides along one dimension. The default leaves that dimension as it is.
struct Slide {
  std::int64_t result;
  std::int64_t size = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
};

Window window_of(const Slide& down, const Slide& across) {
  return {.size = {down.size, across.size},
          .stride = {down.stride, across.stride},
          .padding = {down.padding, across.padding},
          .result = {down.result, across.result}};
}

/// One for each dimension after the channels, for a maximum or an average pooling. Empty where ATen would raise.
std::vector<Slide> slides_of(const Operands& operands, c10::IntArrayRef sizes) {
  const std::size_t axes = sizes.size() - 2;
  const auto for_each_axis = [&](std::size_t at) {
    const c10::DimVector all = operands.integers(at);
    return all.size() == 1 ? c10::DimVector(axes, all.front()) : all;
  };
  const bool is_maximum = operands.name().starts_with("max");
  const c10::DimVector size = for_each_axis(1);
  const c10::DimVector stride = operands.integers(2).empty() ? size : for_each_axis(2);
  const c10::DimVector padding = for_each_axis(3);
  const bool rounds_up = operands.number(is_maximum ? 5 : 4) != 0;
  if (size.size() != axes || stride.size() != axes || padding.size() != axes ||
      (is_maximum ? for_each_axis(4) != c10::DimVector(axes, 1) : !operands.is_none(6))) {
    return {};
  }
  std::vector<Slide> slides;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const std::int64_t length = sizes[2 + axis];
    const std::int64_t step = stride[axis];
    const std::int64_t border = padding[axis];
    const std::int64_t spare = length + (2 * border) - size[axis];
    if (size[axis] < 1 || step < 1 || border < 0 || 2 * border > size[axis] || spare < 0 ||
        (axes == 3 && length < size[axis])) {
      return {};
    }
    const std::int64_t last = (spare + (rounds_up ? step - 1 : 0)) / step;
    // No window starts past the image.
    slides.push_back({last * step >= length + border ? last : last + 1, size[axis], step, border});
  }
  return slides;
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

/// Pools each frame as an image, and then through the frames, as an image that has a line for each of them.
at::Tensor pooled_volumes(const at::Tensor& input, const std::vector<Slide>& slides, Pooling pooling,
                          const LayerRoutines& routines) {
  const auto as_channels_last = [](const at::Tensor& dense, c10::IntArrayRef sizes) {
    return dense.as_strided(sizes, channels_last_strides(sizes));
  };
  const std::int64_t batch = input.size(0);
  const std::int64_t channels = input.size(1);
  const std::int64_t frames = input.size(2);
  const std::int64_t pixels = slides[1].result * slides[2].result;
  at::Tensor result = pooled(as_channels_last(input, {batch * frames, channels, input.size(3), input.size(4)}),
                             window_of(slides[1], slides[2]), pooling, routines);
  if (slides[0].size > 1 || slides[0].stride > 1) {
    result = pooled(as_channels_last(result, {batch, channels, frames, pixels}), window_of(slides[0], {pixels}),
                    pooling, routines);
  }
  const std::array sizes{batch, channels, slides[0].result, slides[1].result, slides[2].result};
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, channels_last_strides(sizes));
  return result;
}

/// Whether the kernels take the input where it lies, and ATen would give the result its layout.
bool is_channels_last(const at::Tensor& input, bool has_volumes) {
  if (has_volumes) {
    return input.scalar_type() == c10::kFloat && input.is_contiguous(c10::MemoryFormat::ChannelsLast3d) &&
           input.suggest_memory_format() == c10::MemoryFormat::ChannelsLast3d;
  }
  return has_dense_pixels(input) && input.suggest_memory_format() == c10::MemoryFormat::ChannelsLast;
}

}  // namespace

std::optional<Tensors> run_pooling(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(0);
  const bool has_volumes = operands.name().ends_with("3d");
  // On volumes, ATen's poolings differ in the layouts that they keep. For a turned one, all give a contiguous result.
  if (!suits_layers(input) || !is_channels_last(input, has_volumes) || (has_volumes && !is_turned(input))) {
    return std::nullopt;
  }
  at::Tensor result;
  if (const bool is_maximum = operands.name().starts_with("max"); is_maximum || operands.name().starts_with("avg")) {
    const std::vector<Slide> slides = slides_of(operands, input.sizes());
    const bool leaves_one_pixel = std::ranges::all_of(slides, [](const Slide& each) { return each.result == 1; });
    if (slides.empty() || (!is_turned(input) && (input.size(1) == 1 || leaves_one_pixel))) {
      return std::nullopt;
    }
    const Pooling mean = operands.number(5) == 0 ? Pooling::kMean : Pooling::kMeanWithPadding;
    const Pooling pooling = is_maximum ? Pooling::kMaximum : mean;
    result = has_volumes ? pooled_volumes(input, slides, pooling, call.routines())
                         : pooled(input, window_of(slides[0], slides[1]), pooling, call.routines());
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
