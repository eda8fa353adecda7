// The rules of operators on images, each of whose results reads a window of its input.

#include <algorithm>

#include "ir/node_kinds.h"
#include "shard/rule_builder.h"

namespace cleave::shard {
namespace {

/// The 2 of "max_pool2d".
std::size_t axes_in_name(const RuleBuilder& b) {
  const std::string_view name = short_name(b.node);
  return static_cast<std::size_t>(name.at(name.find_first_of("123")) - '0');
}

/// Gives a dimension of the result its window and its size.
void set_window(RuleBuilder& b, std::size_t dim, const Window& window, const Size& size) {
  const bool is_one_to_one = window.stride.is(1) && window.padding.is(0) && window.span.is(1) && !window.spreads;
  if (!is_one_to_one) {
    Factor& factor = b.rule.factors[b.result().factors[dim]];
    factor.name = "tile";
    factor.window = window;
  }
  b.result().shape[dim] = size;
}

/// Makes the last dimensions slide, as those of a convolution or a pool do.
void slide(RuleBuilder& b, const Shape& kernel, const Shape& default_stride) {
  const std::size_t axes = kernel.size();
  const std::size_t first = b.rank() - axes;
  const Shape stride = b.per_axis("stride", axes, default_stride);
  const Shape padding = b.per_axis("padding", axes, {0});
  const Shape dilation = b.per_axis("dilation", axes, {1});
  const bool rounds_up = b.constant("ceil_mode") != 0;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const Size& rows = b.shape()[first + axis];
    const Size span = (dilation[axis] * (kernel[axis] - 1)) + 1;
    const Size room = rows + ((padding[axis] * 2) - span);
    Size last = rounds_up ? ceil_div(room, stride[axis]) : floor_div(room, stride[axis]);
    if (rounds_up) {  // No window starts in the padding at the end.
      last = last - at_least(last * stride[axis], rows + padding[axis]);
    }
    // oneDNN can crash on a piece of one row if some windows lie entirely in the padding.
    set_window(
        b, first + axis,
        {.stride = stride[axis], .padding = padding[axis], .span = span, .holds = at_least(span - 1, padding[axis])},
        last + 1);
  }
  b.rule.adapt = [padding, first, factors = b.rule.factors](PieceCall& call) {
    if (factors[call.factor].window) {
      Shape own = padding;
      own[call.dim - first] = call.padding;
      call.argument("padding") = emit_list(call.graph(), own);
    }
  };
}

void spread_transposed(RuleBuilder& b, const Shape& kernel) {
  const std::size_t axes = kernel.size();
  const Shape stride = b.per_axis("stride", axes, {1});
  const Shape padding = b.per_axis("padding", axes, {0});
  const Shape dilation = b.per_axis("dilation", axes, {1});
  const Shape extra = b.per_axis("output_padding", axes, {0});
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const std::size_t dim = b.rank() - axes + axis;
    const Size overlap = (dilation[axis] * (kernel[axis] - 1)) + 1 - stride[axis];
    const Size& cropped = padding[axis];
    set_window(b, dim,
               {.spreads = true,
                .stride = stride[axis],
                .before = most(overlap - cropped, 0),
                .after = most(cropped, (cropped * 2) - overlap)},
               (b.shape()[dim] * stride[axis]) + (overlap - (cropped * 2) + extra[axis]));
  }
}

/// For `padding="same"` and `padding="valid"`.
void slide_by_name(RuleBuilder& b, const Shape& kernel) {
  const std::size_t axes = kernel.size();
  const std::optional<std::string> name = jit::constant_as<std::string>(b.argument("padding"));
  require(name == "same" || name == "valid");
  const Shape stride = b.per_axis("stride", axes, {1});
  const Shape dilation = b.per_axis("dilation", axes, {1});
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const std::size_t dim = b.rank() - axes + axis;
    const Size reach = dilation[axis] * (kernel[axis] - 1);
    if (name == "same") {
      set_window(b, dim, {.spreads = true, .before = floor_div(reach, 2), .after = ceil_div(reach, 2)}, b.shape()[dim]);
    } else {
      set_window(b, dim, {.stride = stride[axis], .span = reach + 1},
                 floor_div(b.shape()[dim] - reach - 1, stride[axis]) + 1);
    }
  }
}

void convolution(RuleBuilder& b) {
  const Shape weight = b.shape(1);
  require(weight.size() >= 3 && weight.size() <= 5 && b.rank() + 1 >= weight.size() && b.rank() <= weight.size());
  const Shape kernel(weight.begin() + 2, weight.end());
  const bool is_transposed = short_name(b.node).starts_with("conv_transpose") || b.constant("transposed") != 0;
  const std::string image = std::string("xyz").substr(0, kernel.size());
  const std::string taps = std::string("uvw").substr(0, kernel.size());
  const std::map<char, int> letters =
      b.einsum("*i" + image + (is_transposed ? ",io" : ",oi") + taps + ",o->*o" + image);
  b.rule.factors[letters.at('i')].name = "input feature";
  b.rule.factors[letters.at('o')].name = "output feature";
  for (const char tap : taps) {
    b.forbid(letters.at(tap));
  }
  if (const std::int64_t groups = b.constant("groups", 1); groups != 1) {
    b.result().shape[b.rank() - kernel.size() - 1] = is_transposed ? weight[1] * groups : weight[0];
    b.forbid(letters.at('i'));
    b.forbid(letters.at('o'));
  }
  if (is_transposed) {
    spread_transposed(b, kernel);
  } else if (b.argument("padding")->type()->kind() == c10::TypeKind::StringType) {
    slide_by_name(b, kernel);
  } else {
    slide(b, kernel, {1});
  }
}

/// Starts the rule of an operator that works on each channel's last `axes` dimensions. Returns the first of those.
std::size_t keep_channels(RuleBuilder& b, std::size_t axes) {
  require(b.rank() >= axes);
  b.add_result(b.keep_all_but(), b.shape());
  return b.rank() - axes;
}

void pool(RuleBuilder& b) {
  keep_channels(b, axes_in_name(b));
  const Shape kernel = b.per_axis("kernel_size", axes_in_name(b), {});
  slide(b, kernel, kernel);
}

void adaptive_pool(RuleBuilder& b) {
  const std::size_t first = keep_channels(b, axes_in_name(b));
  const Shape sizes = b.per_axis("output_size", axes_in_name(b), {});
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    b.result().shape[first + axis] = sizes[axis];
    b.forbid(b.result().factors[first + axis]);
  }
}

/// The constant factors by which an upsampling scales its axes. Empty if it is given none.
std::vector<double> scales_of(const RuleBuilder& b) {
  std::vector<double> scales;
  for (jit::Value* input : b.node->inputs()) {
    const bool is_list = input == b.argument("scale_factors");
    if (!is_list && input->type()->kind() != c10::TypeKind::FloatType) {
      require(input->mustBeNone() || input->type()->kind() != c10::TypeKind::OptionalType);
      continue;
    }
    for (jit::Value* each :
         is_list && !is_literal(input->node()) ? input->node()->inputs().vec() : std::vector{input}) {
      const c10::IValue scale = jit::toIValue(each).value_or(c10::IValue());
      require(scale.isDouble() || scale.isDoubleList());
      const std::vector<double> own = scale.isDouble() ? std::vector{scale.toDouble()} : scale.toDoubleVector();
      scales.insert(scales.end(), own.begin(), own.end());
    }
  }
  return scales;
}

/// Only for a power of two are the kernels' coordinates the same in a piece as in the whole.
void upsample(RuleBuilder& b) {
  constexpr std::int64_t kLargestScale = 64;
  const std::size_t axes = axes_in_name(b);
  const std::size_t first = keep_channels(b, axes);
  const std::vector<double> scales = scales_of(b);
  const Shape sizes = b.numbers("output_size");
  require((scales.empty() || scales.size() == axes) && (sizes.empty() ? !scales.empty() : sizes.size() == axes));
  const bool is_linear = short_name(b.node).find("linear") != std::string_view::npos;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const Size& rows = b.shape()[first + axis];
    require(scales.empty() ||
            (scales[axis] >= 1 && scales[axis] <= kLargestScale && std::trunc(scales[axis]) == scales[axis]));
    const Size scale = scales.empty() ? floor_div(sizes[axis], rows) : static_cast<std::int64_t>(scales[axis]);
    const Size size = sizes.empty() ? rows * scale : sizes[axis];
    const Size halo = is_linear ? ceil_div(scale, 2) : 0;
    const Size is_exact = equal(size, rows * scale) * equal(floor_div(kLargestScale, scale) * scale, kLargestScale);
    set_window(b, first + axis,
               {.spreads = true,
                .stride = scale,
                .before = halo,
                .after = halo,
                .holds = is_exact * equal(b.number("align_corners"), 0)},
               size);
  }
  b.rule.adapt = [sizes, first, factors = b.rule.factors](PieceCall& call) {
    if (factors[call.factor].window && !sizes.empty()) {
      Shape own = sizes;
      own[call.dim - first] = call.length;
      call.argument("output_size") = emit_list(call.graph(), own);
    }
  };
}

void pad(RuleBuilder& b) {
  const Shape amounts = b.numbers(b.argument("pad") != nullptr ? "pad" : "padding");
  std::optional<std::string> mode = b.node->kind() == aten::constant_pad_nd ? "constant" : "reflect";
  if (b.argument("mode") != nullptr) {
    mode = jit::constant_as<std::string>(b.argument("mode"));
  }
  require(mode.has_value() && amounts.size() % 2 == 0);
  keep_channels(b, amounts.size() / 2);
  for (std::size_t at = 0; at < amounts.size(); at += 2) {
    const std::size_t dim = b.rank() - 1 - (at / 2);
    const Size& before = amounts[at];
    const Size& after = amounts[at + 1];
    // A piece at an edge needs the rows that are mirrored there.
    const Size mirrored = mode == "constant" ? 0 : most(before, after);
    set_window(b, dim,
               {.spreads = true,
                .before = mode == "constant" ? before : before + after + mirrored,
                .after = mode == "constant" ? 0 - before : mirrored,
                .holds = at_least(least(before, after), 0) * (mode == "circular" ? 0 : 1)},
               b.shape()[dim] + (before + after));
  }
}

}  // namespace

Entries window_entries() {
  // clang-format off
  return {
      {convolution, {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
                     "convolution", "_convolution", "_convolution_mode"}},
      {pool, {"max_pool1d", "max_pool2d", "max_pool3d", "max_pool2d_with_indices", "avg_pool1d", "avg_pool2d"}},
      {adaptive_pool, {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool2d"}},
      {upsample, {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
                  "upsample_bilinear2d", "upsample_trilinear3d"}},
      {pad, {"pad", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"}},
  };
  // clang-format on
}

}  // namespace cleave::shard
