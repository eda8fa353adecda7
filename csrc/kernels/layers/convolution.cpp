// Convolutions in one or two dimensions, on images whose channels are adjacent in memory.

#include <algorithm>

#include "kernels/derived.h"
#include "kernels/layers/convolution.h"
#include "kernels/layers/images.h"
#include "kernels/layers/matrices.h"
#include "kernels/layouts.h"

namespace cleave::layers {
namespace {

bool is_depthwise(const Convolution& convolution) {
  const c10::IntArrayRef weight_sizes = convolution.weight_sizes;
  return convolution.groups > 1 && convolution.groups == weight_sizes[0] && weight_sizes[1] == 1 &&
         weight_sizes[3] <= kWidestDepthwiseWindow;
}

/// Each pixel's window as a row of a product, read where it lies. `input` has the padding as its border.
LeftSide windows_in(const Pixels& input, const Convolution& convolution, std::int64_t images) {
  const Window& window = convolution.window;
  const std::int64_t channels = input.channels / convolution.groups;
  LeftSide left{input.data,
                {images, window.result[0], window.result[1]},
                {input.image_stride, window.stride[0] * input.line_stride, window.stride[1] * input.pixel_stride},
                {},
                channels};
  const std::int64_t step = window.dilation[1] * input.pixel_stride;
  const std::int64_t together = step == channels ? window.size[1] : 1;
  for (std::int64_t y = 0; y < window.size[0]; ++y) {
    for (std::int64_t x = 0; x < window.size[1]; x += together) {
      add_stretch(left.stretches, (y * window.dilation[0] * input.line_stride) + (x * step), together * channels);
    }
  }
  return left;
}

void convolve_depthwise(at::Tensor input, const at::Tensor& weight, const Window& window, const at::Tensor& result,
                        const Epilogue& epilogue, const LayerRoutines& routines) {
  const auto pack = [&] {
    return in_two_dimensions(weight)
        .permute({2, 3, 0, 1})
        .to(c10::kFloat, /*non_blocking=*/false, /*copy=*/true, c10::MemoryFormat::Contiguous);
  };
  at::Tensor taps = kept_as(kDepthwiseForm, weight, routines, pack);
  if (!taps.defined()) {
    taps = pack();
  }
  const Pixels pixels = pixels_of(input, routines);
  by_lines(result, 4.0 * static_cast<double>(window.size[0] * window.size[1]), [&](Lines lines, const Block& block) {
    epilogue.run(block, [&](const Store& store) {
      routines.convolve_depthwise(pixels, window, taps.const_data_ptr<float>(), lines, store);
    });
  });
}

/// Returns false where ATen must do it after all.
bool convolve(at::Tensor input, const at::Tensor& weight, const Convolution& convolution, const at::Tensor& result,
              const Epilogue& epilogue, const LayerRoutines& routines) {
  constexpr std::int64_t kPixelsWorthPacking = 512;  // For one call alone.
  const Window& window = convolution.window;
  if (is_depthwise(convolution)) {
    convolve_depthwise(std::move(input), weight, window, result, epilogue, routines);
    return true;
  }
  const std::int64_t pixels = result.numel() / result.size(1);
  const std::int64_t depth = weight.numel() / weight.size(0);
  const bool is_one_matrix = convolution.groups == 1 && depth == weight.size(1);
  const auto pack = [&] { return pack_windows(weight, convolution.groups, routines); };
  at::Tensor packed;
  if (const std::int64_t side = winograd_side(convolution.weight_sizes, window, convolution.groups); side > 0) {
    packed = kept_as(kWinogradForm, weight, routines, [&] { return pack_for_winograd(weight, side, routines); });
    if (packed.defined()) {
      return convolve_by_winograd(pixels_of(input, routines), window, side, packed.const_data_ptr<float>(),
                                  result.sizes(), epilogue, routines);
    }
  } else if (!is_one_matrix || pixels > kFewRows) {
    packed = kept_as(convolution.groups, weight, routines, pack);
  }
  if (!packed.defined() && !is_one_matrix) {
    if (pixels < kPixelsWorthPacking) {
      return false;
    }
    packed = pack();
  }
  const Matrix matrix{weight.const_data_ptr(), weight.scalar_type(), depth, weight.size(0) / convolution.groups,
                      weight.stride(1),        weight.stride(0)};
  multiply(windows_in(pixels_of(input, routines, window.padding), convolution, result.size(0)),
           {matrix, packed.defined() ? packed.const_data_ptr<float>() : nullptr, convolution.groups}, epilogue,
           routines);
  return true;
}

/// Whether a convolution has so little arithmetic for each pixel that turning its input and its result would take
/// longer.
bool is_quicker_unturned(const LayerCall& call, const at::Tensor& input, const at::Tensor& weight) {
  constexpr std::int64_t kFewestTerms = 128;
  constexpr std::int64_t kWorkOfATurn = 64;  // In multiply-adds, for each channel.
  const bool has_planes = input.scalar_type() == c10::kFloat && input.stride(1) != 1 && input.size(1) > 1 &&
                          call.recipe.ending != Recipe::Ending::kPassOn;
  return has_planes && (weight.numel() / weight.size(0) < kFewestTerms || weight.size(0) < kFewestColumns ||
                        weight.numel() < kWorkOfATurn * (input.size(1) + weight.size(0)));
}

}  // namespace

at::Tensor pack_windows(const at::Tensor& weight, std::int64_t groups, const LayerRoutines& routines) {
  const at::Tensor matrices = weight.movedim(1, -1).reshape({groups, weight.size(0) / groups, -1});
  const std::int64_t size = packed_size(matrices.size(2), matrices.size(1));
  at::Tensor packed = allocate_packed(groups * size);
  for (std::int64_t group = 0; group < groups; ++group) {
    routines.pack(matrix_in(matrices, /*transposed=*/true, group * matrices.stride(0)),
                  packed.mutable_data_ptr<float>() + (group * size));
  }
  return packed;
}

at::Tensor kept_as(std::int64_t form, const at::Tensor& weight, const LayerRoutines& routines,
                   c10::function_ref<at::Tensor()> pack) {
  const std::shared_ptr<const Tensors> packed =
      derived_from({&weight, 1}, {&routines, form}, [&] { return Tensors{pack()}; });
  return packed ? packed->front() : at::Tensor();
}

std::int64_t packed_size(const Convolution& convolution) {
  const c10::IntArrayRef weight_sizes = convolution.weight_sizes;
  const std::int64_t taps = weight_sizes[2] * weight_sizes[3];
  if (convolution.is_transposed) {
    return packed_size(weight_sizes[0], taps * weight_sizes[1]);
  }
  if (convolution.through_frames) {
    return packed_size(weight_sizes[1] * convolution.through_frames->size[1] * taps, weight_sizes[0]);
  }
  if (is_depthwise(convolution)) {
    return weight_sizes[0] * taps;
  }
  const std::int64_t side = winograd_side(weight_sizes, convolution.window, convolution.groups);
  return convolution.groups * (side > 0 ? (side + 2) * (side + 2) : taps) *
         packed_size(weight_sizes[1], weight_sizes[0] / convolution.groups);
}

std::optional<Tensors> run_convolution(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(0);
  const at::Tensor& weight = operands.tensor(1);
  if (!suits_layers(input) || !suits_layers(weight) || input.scalar_type() != weight.scalar_type()) {
    return std::nullopt;
  }
  const std::optional<Convolution> convolution = convolution_of(operands, input.sizes(), weight.sizes());
  if (!convolution || is_left_to_aten(input.scalar_type(), INT64_MAX)) {
    return std::nullopt;
  }
  // In one dimension ATen makes its input contiguous, and in three its kernels differ in the layouts that they keep.
  const bool has_a_known_layout =
      input.dim() == 4 || (weight.is_contiguous() && weight.suggest_memory_format() == c10::MemoryFormat::Contiguous &&
                           original_format(input) == c10::MemoryFormat::Contiguous);
  if (!has_a_known_layout || (!convolution->is_transposed && is_quicker_unturned(call, input, weight))) {
    return std::nullopt;
  }
  constexpr c10::MemoryFormat kLast = c10::MemoryFormat::ChannelsLast;
  const c10::MemoryFormat format = weight.suggest_memory_format() == kLast ? kLast : original_format(input);
  c10::DimVector sizes(convolution->result_sizes.begin(), convolution->result_sizes.end());
  if (input.dim() == 3) {
    sizes.erase(sizes.begin() + 2);
  } else if (convolution->through_frames) {
    sizes.insert(sizes.begin() + 2, convolution->through_frames->result[1]);
  }
  at::Tensor result;
  std::optional<Epilogue> epilogue = call.into_images(sizes, input.scalar_type(), format, result);
  if (!epilogue || !call.add_bias_and_norm(operands.tensor(2), result, 1, *epilogue)) {
    return std::nullopt;
  }
  const auto in_a_plane = convolution->is_transposed ? convolve_transposed : convolve;
  const bool has_run = convolution->through_frames
                           ? convolve_volumes(input, weight, *convolution, *epilogue, call.routines())
                           : in_a_plane(in_two_dimensions(input), weight, *convolution, in_two_dimensions(result),
                                        *epilogue, call.routines());
  return has_run ? std::optional(Tensors{std::move(result)}) : std::nullopt;
}

}  // namespace cleave::layers
