// Convolutions in three dimensions. As in two, each voxel's window is a row of a product, and is read where it lies.

#include "kernels/layers/convolution.h"
#include "kernels/layers/images.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {
namespace {

/// The volumes as floats with adjacent channels, and with a border of zeros.
at::Tensor with_border(const at::Tensor& volumes, const std::array<std::int64_t, 3>& border) {
  c10::DimVector sizes(volumes.sizes());
  for (std::size_t axis = 0; axis < border.size(); ++axis) {
    sizes[2 + axis] += 2 * border.at(axis);
  }
  if (volumes.sizes() == c10::IntArrayRef(sizes) && volumes.scalar_type() == c10::kFloat && volumes.stride(1) == 1) {
    return volumes;
  }
  at::Tensor whole = allocate(sizes, channels_last_strides(sizes), c10::kFloat, c10::kCPU).zero_();
  at::Tensor inside = whole;
  for (std::int64_t axis = 0; axis < std::ssize(border); ++axis) {
    inside = inside.narrow(2 + axis, border.at(axis), volumes.size(2 + axis));
  }
  inside.copy_(volumes);
  return whole;
}

}  // namespace

bool convolve_volumes(const at::Tensor& input, const at::Tensor& weight, const Convolution& convolution,
                      const Epilogue& epilogue, const LayerRoutines& routines) {
  const std::int64_t columns = weight.size(0);
  const std::int64_t depth = weight.numel() / columns;
  const at::Tensor packed =
      kept_as(convolution.groups, weight, routines, [&] { return pack_windows(weight, convolution.groups, routines); });
  if (!packed.defined() || !convolution.through_frames) {
    return false;
  }
  const Window& window = convolution.window;
  const Window& frames = *convolution.through_frames;
  const at::Tensor volumes = with_border(input, {frames.padding[1], window.padding[0], window.padding[1]});
  const c10::IntArrayRef strides = volumes.strides();
  LeftSide left{
      volumes.const_data_ptr<float>(),
      {input.size(0), frames.result[1], window.result[0], window.result[1]},
      {strides[0], frames.stride[1] * strides[2], window.stride[0] * strides[3], window.stride[1] * strides[4]},
      {}};
  const std::int64_t step = window.dilation[1] * strides[4];
  const std::int64_t together = step == input.size(1) ? window.size[1] : 1;
  for (std::int64_t frame = 0; frame < frames.size[1]; ++frame) {
    for (std::int64_t y = 0; y < window.size[0]; ++y) {
      const std::int64_t line = (frame * frames.dilation[1] * strides[2]) + (y * window.dilation[0] * strides[3]);
      for (std::int64_t x = 0; x < window.size[1]; x += together) {
        add_stretch(left.stretches, line + (x * step), together * input.size(1));
      }
    }
  }
  multiply(left, {{.depth = depth, .columns = columns}, packed.const_data_ptr<float>()}, epilogue, routines);
  return true;
}

}  // namespace cleave::layers
