// Reads a convolution from the operands of any of ATen's operators for one.

#include "kernels/layers/convolution.h"
#include "kernels/layers/images.h"

namespace cleave::layers {
namespace {

using Pair = std::array<std::int64_t, 2>;

/// Where an operator has the operands that follow the input, the weight, the bias, the stride and the padding.
struct Form {
  std::size_t dilation = 5;
  std::size_t groups = 6;
  std::optional<std::size_t> output_padding{};  ///< Only if it is transposed.
};

Form form_of(const Operands& operands) {
  if (operands.name().starts_with("conv_transpose")) {
    return {7, 6, 5};
  }
  if (operands.name().ends_with("convolution")) {
    return {5, 8, operands.number(6) == 0 ? std::nullopt : std::optional<std::size_t>(7)};
  }
  return {};
}

/// The padding that "valid" or "same" stands for. Nullopt if that differs between the two sides.
std::optional<Pair> padding_named(std::string_view name, const Window& window) {
  const Pair total{window.dilation[0] * (window.size[0] - 1), window.dilation[1] * (window.size[1] - 1)};
  if (name == "same" && window.stride == Pair{1, 1} && total[0] % 2 == 0 && total[1] % 2 == 0) {
    return Pair{total[0] / 2, total[1] / 2};
  }
  return name == "valid" ? std::optional(Pair{0, 0}) : std::nullopt;
}

/// Sets the window's `result`. Returns false where ATen would raise.
bool size_the_result(Window& window, Pair input, const std::optional<Pair>& output_padding) {
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t stride = window.stride.at(axis);
    const std::int64_t reach = window.dilation.at(axis) * (window.size.at(axis) - 1);
    const std::int64_t border = 2 * window.padding.at(axis);
    const std::int64_t extra = output_padding ? output_padding->at(axis) : 0;
    const std::int64_t last =
        output_padding ? ((input.at(axis) - 1) * stride) + reach - border + extra : input.at(axis) + border - reach - 1;
    if (stride < 1 || window.dilation.at(axis) < 1 || border < 0 || extra < 0 || extra >= stride || last < 0) {
      return false;
    }
    window.result.at(axis) = (output_padding ? last : last / stride) + 1;
  }
  return true;
}

/// The convolution over the last one or two dimensions, or with `is_through_frames` over the first of three.
std::optional<Convolution> convolution_in_a_plane(const Operands& operands, c10::IntArrayRef input_sizes,
                                                  c10::IntArrayRef weight_sizes, bool is_through_frames) {
  const std::size_t axes = input_sizes.size() - 2;
  const auto pair = [&](std::size_t at, std::int64_t for_a_single_line) -> std::optional<Pair> {
    const c10::DimVector given = operands.integers(at);
    if (given.size() != axes && given.size() != 1) {
      return std::nullopt;
    }
    return axes == 1 || is_through_frames ? Pair{for_a_single_line, given[0]}
                                          : Pair{given[given.size() == 1 ? 0 : axes - 2], given.back()};
  };
  const Form form = form_of(operands);
  const auto input = in_two_dimensions(is_through_frames ? input_sizes.slice(0, 3) : input_sizes);
  const auto weight = in_two_dimensions(is_through_frames ? weight_sizes.slice(0, 3) : weight_sizes);
  const std::optional<Pair> stride = pair(3, 1);
  const std::optional<Pair> dilation = pair(form.dilation, 1);
  const std::optional<Pair> output_padding = form.output_padding ? pair(*form.output_padding, 0) : std::nullopt;
  const auto groups = static_cast<std::int64_t>(operands.number(form.groups).value_or(0));
  const bool has_its_channels = form.output_padding
                                    ? output_padding && groups == 1 && input[1] == weight[0]
                                    : groups > 0 && input[1] == weight[1] * groups && weight[0] % groups == 0;
  if (!stride || !dilation || !has_its_channels) {
    return std::nullopt;
  }
  Window window{.size = {weight[2], weight[3]}, .stride = *stride, .dilation = *dilation};
  const std::optional<Pair> padding = operands.word(4).empty() ? pair(4, 0) : padding_named(operands.word(4), window);
  window.padding = padding.value_or(Pair{});
  if (!padding || !size_the_result(window, {input[2], input[3]}, output_padding)) {
    return std::nullopt;
  }
  const std::array result{input[0], weight[output_padding ? 1 : 0], window.result[0], window.result[1]};
  return Convolution{window, groups, weight, result, output_padding.has_value()};
}

}  // namespace

std::optional<Convolution> convolution_of(const Operands& operands, c10::IntArrayRef input_sizes,
                                          c10::IntArrayRef weight_sizes) {
  const std::size_t rank = input_sizes.size();
  const bool names_its_axes = operands.name().ends_with('d');
  if (rank < 3 || rank > 5 || weight_sizes.size() != rank ||
      (names_its_axes && !operands.name().ends_with(std::to_string(rank - 2) + "d"))) {
    return std::nullopt;
  }
  std::optional<Convolution> convolution =
      convolution_in_a_plane(operands, input_sizes, weight_sizes, /*is_through_frames=*/false);
  if (!convolution || rank < 5) {
    return convolution;
  }
  const std::optional<Convolution> frames =
      convolution_in_a_plane(operands, input_sizes, weight_sizes, /*is_through_frames=*/true);
  if (!frames || convolution->is_transposed || convolution->groups > 1) {
    return std::nullopt;
  }
  convolution->through_frames = frames->window;
  return convolution;
}

}  // namespace cleave::layers
