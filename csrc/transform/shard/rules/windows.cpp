// The rules of operators on images, each of whose results reads a window of its input.

#include <algorithm>

#include "ir/node_kinds.h"
#include "shard/rule_builder.h"

namespace cleave::shard {
namespace {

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
    b.set_window(
        first + axis,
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
    b.set_window(dim,
                 {.kind = Window::Kind::kSpreads,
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
      b.set_window(dim, {.kind = Window::Kind::kSpreads, .before = floor_div(reach, 2), .after = ceil_div(reach, 2)},
                   b.shape()[dim]);
    } else {
      b.set_window(dim, {.stride = stride[axis], .span = reach + 1},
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

void pool(RuleBuilder& b) {
  b.keep_channels(b.axes_in_name());
  const Shape kernel = b.per_axis("kernel_size", b.axes_in_name(), {});
  slide(b, kernel, kernel);
}

void adaptive_pool(RuleBuilder& b) {
  const std::size_t first = b.keep_channels(b.axes_in_name());
  const Shape sizes = b.per_axis("output_size", b.axes_in_name(), {});
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    b.result().shape[first + axis] = sizes[axis];
    b.forbid(b.result().factors[first + axis]);
  }
}

void pad(RuleBuilder& b) {
  const Shape amounts = b.numbers(b.argument("pad") != nullptr ? "pad" : "padding");
  std::optional<std::string> mode = b.node->kind() == aten::constant_pad_nd ? "constant" : "reflect";
  if (b.argument("mode") != nullptr) {
    mode = jit::constant_as<std::string>(b.argument("mode"));
  }
  require(mode.has_value() && amounts.size() % 2 == 0);
  b.keep_channels(amounts.size() / 2);
  for (std::size_t at = 0; at < amounts.size(); at += 2) {
    const std::size_t dim = b.rank() - 1 - (at / 2);
    const Size& before = amounts[at];
    const Size& after = amounts[at + 1];
    // A piece at an edge needs the rows that are mirrored there.
    const Size mirrored = mode == "constant" ? 0 : most(before, after);
    b.set_window(dim,
                 {.kind = Window::Kind::kSpreads,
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
      {pad, {"pad", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"}},
  };
  // clang-format on
}

}  // namespace cleave::shard
