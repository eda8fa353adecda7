// `cat` along the channels of images whose channels are adjacent in memory.

#include <algorithm>

#include "kernels/layers/images.h"
#include "kernels/layers/layer.h"

namespace cleave::layers {

std::optional<Tensors> run_concatenation(const LayerCall& call) {
  const Tensors parts = call.operands(0).tensors(0);
  const auto is_like_the_first = [&](const at::Tensor& each) {
    return suits_layers(each) && has_dense_pixels(each) && !each.is_contiguous() &&
           each.is_contiguous(c10::MemoryFormat::ChannelsLast) && each.size(0) == parts[0].size(0) &&
           each.sizes().slice(2) == parts[0].sizes().slice(2);
  };
  if (parts.empty() || call.operands(0).number(1) != 1 || !std::ranges::all_of(parts, is_like_the_first)) {
    return std::nullopt;
  }
  c10::DimVector sizes(parts[0].sizes());
  sizes[1] = 0;
  for (const at::Tensor& part : parts) {
    sizes[1] += part.size(1);
  }
  at::Tensor result = allocate(sizes, channels_last_strides(sizes), c10::kFloat, c10::kCPU);
  auto* const data = result.mutable_data_ptr<float>();
  by_lines(result, 8, [&](Lines /*lines*/, const Block& block) {
    float* to = data + (block.row * sizes[1]);
    for (const at::Tensor& part : parts) {
      const std::int64_t channels = part.size(1);
      const float* const from = part.const_data_ptr<float>() + (block.row * channels);
      for (std::int64_t row = 0; row < block.rows; ++row) {
        std::copy_n(from + (row * channels), channels, to + (row * sizes[1]));
      }
      to += channels;
    }
  });
  return Tensors{std::move(result)};
}

}  // namespace cleave::layers
