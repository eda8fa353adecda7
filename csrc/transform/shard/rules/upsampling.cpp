// The rule of `interpolate`, nearest or linear.

#include <bit>
#include <cmath>

#include "ir/node_kinds.h"
#include "shard/rule_builder.h"

namespace cleave::shard {
namespace {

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

bool is_linear(const jit::Node* node) {
  return short_name(node).find("linear") != std::string_view::npos;
}

/// Resamples a piece along the cut, from `rows` rows in all to `size`. Which rows a result reads, and with what
/// weights, depends on its place in the whole. So the same kernel first works that out, on the rows' numbers.
jit::Value* emit_resampled(PieceCall& call, const Size& rows, const Size& size, const c10::IValue& scale) {
  jit::Graph& graph = call.graph();
  jit::Value* const piece = call.inputs[0];
  const auto op = [&](const char* name, const std::vector<jit::NamedValue>& arguments,
                      const std::vector<jit::NamedValue>& keywords = {}) {
    return graph.insert(c10::Symbol::aten(name), arguments, keywords);
  };
  const auto upsampled = [&](jit::Value* numbers) {
    jit::Value* const line = op("reshape", {numbers, emit_list(graph, {1, 1, rows})});
    jit::Value* const sizes = emit_list(graph, {size});
    jit::Value* const all = is_linear(call.original)
                                ? op("upsample_linear1d", {line, sizes, call.argument("align_corners"), scale})
                                : op("upsample_nearest1d", {line, sizes, scale});
    return emit_slice(op("flatten", {all}), 0, call.first, call.first + call.length);
  };
  const auto rows_at = [&](jit::Value* places) {
    jit::Value* const within =
        op("sub", {op("clamp", {places, 0, (rows - 1).emit(graph)}), call.input_first.emit(graph)});
    return op("index_select", {piece, call.dim, op("to", {within, static_cast<std::int64_t>(at::kLong)})});
  };
  jit::Value* const dtype =
      op("promote_types", {graph.insert(prim::dtype, {piece}), static_cast<std::int64_t>(at::kFloat)});
  jit::Value* const numbers = op("arange", {rows.emit(graph)}, {{"dtype", dtype}});
  jit::Value* const places = upsampled(numbers);
  if (!is_linear(call.original)) {
    return rows_at(places);
  }
  // Each result lies between an even row and an odd one. The rounding of its place so cannot mix up their weights.
  jit::Value* const halves = op("mul", {places, 0.5});
  jit::Value* const even = rows_at(op("mul", {op("round", {halves}), 2}));
  jit::Value* const odd = rows_at(op("add", {op("mul", {op("floor", {halves}), 2}), 1}));
  Shape along(call.rank - call.dim, 1);
  along.front() = call.length;
  jit::Value* const weights = op("reshape", {upsampled(op("remainder", {numbers, 2})), emit_list(graph, along)});
  return op("type_as", {op("addcmul", {op("mul", {even, op("rsub", {weights, 1})}), odd, weights}), piece});
}

void upsample(RuleBuilder& b) {
  constexpr double kLargestScale = 1024;
  const std::size_t axes = b.axes_in_name();
  const std::size_t first = b.keep_channels(axes);
  const std::vector<double> scales = scales_of(b);
  const Shape given = b.numbers("output_size");
  require((scales.empty() || scales.size() == axes) && (given.empty() ? !scales.empty() : given.size() == axes));
  for (std::size_t axis = 0; axis < axes; ++axis) {
    Window window{.kind = Window::Kind::kResamples};
    if (!given.empty()) {
      b.set_window(first + axis, window, given[axis]);
      continue;
    }
    require(scales[axis] >= 1 && scales[axis] <= kLargestScale && std::trunc(scales[axis]) == scales[axis]);
    const auto scale = static_cast<std::int64_t>(scales[axis]);
    // With a power of two, the kernel's coordinates are the same in a piece as in the whole.
    if (std::has_single_bit(static_cast<std::uint64_t>(scale)) && b.constant("align_corners") == 0) {
      const Size halo = is_linear(b.node) ? ceil_div(scale, 2) : 0;
      window = {.kind = Window::Kind::kSpreads, .stride = scale, .before = halo, .after = halo};
    }
    b.set_window(first + axis, window, b.shape()[first + axis] * scale);
  }
  b.rule.adapt = [=, factors = b.rule.factors, input = b.shape(), result = b.result().shape](PieceCall& call) {
    const std::optional<Window>& window = factors[call.factor].window;
    if (!window || window->kind != Window::Kind::kResamples) {
      return;
    }
    const std::size_t axis = call.dim - first;
    call.inputs[0] =
        emit_resampled(call, input[call.dim], result[call.dim], scales.empty() ? c10::IValue() : scales[axis]);
    Shape sizes(result.begin() + static_cast<std::ptrdiff_t>(first), result.end());
    sizes[axis] = call.length;
    call.argument("output_size") = emit_list(call.graph(), sizes);
    // The last argument has the scales of all axes, or the last arguments one each.
    const bool has_list = call.original->schema().argumentIndexWithName("scale_factors").has_value();
    call.inputs[call.inputs.size() - (has_list ? 1 : axes - axis)] = call.graph().insertConstant({});
  };
}

}  // namespace

Entries upsampling_entries() {
  return {{upsample,
           {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
            "upsample_bilinear2d", "upsample_trilinear3d"}}};
}

}  // namespace cleave::shard
