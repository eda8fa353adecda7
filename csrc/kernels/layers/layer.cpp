#include "kernels/layers/layer.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>

#include "kernels/layers/images.h"
#include "kernels/layouts.h"

namespace cleave::layers {

bool Operands::is_none(std::size_t at) const {
  const Recipe::Operand& operand = operation_.operands.at(at);
  return operand.kind == Recipe::Operand::Kind::kTensor
             ? !tensor(at).defined()
             : operand.kind == Recipe::Operand::Kind::kLiteral && operand.literal.isNone();
}

const at::Tensor& Operands::tensor_of(const Recipe::Operand& operand) const {
  static const at::Tensor kUndefined;
  return operand.kind == Recipe::Operand::Kind::kTensor ? arguments_.tensors[operand.index] : kUndefined;
}

Tensors Operands::tensors(std::size_t at) const {
  Tensors all;
  for (const Recipe::Operand& item : operation_.operands.at(at).items) {
    all.push_back(tensor_of(item));
  }
  return all;
}

std::optional<double> Operands::number_of(const Recipe::Operand& operand) const {
  using Kind = Recipe::Operand::Kind;
  if (operand.kind == Kind::kInt) {
    return arguments_.ints[operand.index];
  }
  if (operand.kind == Kind::kFloat) {
    return arguments_.floats[operand.index];
  }
  if (const at::Tensor& tensor = tensor_of(operand);
      tensor.defined() && tensor.dim() == 0 && tensor.is_floating_point()) {
    return tensor.item<double>();
  }
  return operand.literal.isScalar() ? std::optional(operand.literal.toScalar().toDouble()) : std::nullopt;
}

c10::DimVector Operands::integers(std::size_t at) const {
  const Recipe::Operand& operand = operation_.operands.at(at);
  if (operand.literal.isIntList()) {
    return operand.literal.toDimVector();
  }
  c10::DimVector all;
  for (const Recipe::Operand& item : operand.items) {
    all.push_back(static_cast<std::int64_t>(number_of(item).value_or(0)));
  }
  return all;
}

std::string_view Operands::word(std::size_t at) const {
  const c10::IValue& literal = operation_.operands.at(at).literal;
  return literal.isString() ? std::string_view(literal.toStringRef()) : std::string_view();
}

std::optional<std::array<std::int64_t, 2>> Operands::pair(std::size_t at) const {
  const c10::DimVector all = integers(at);
  return all.size() == 1 || all.size() == 2 ? std::optional(std::array{all.front(), all.back()}) : std::nullopt;
}

std::optional<Epilogue> LayerCall::into_rows(c10::IntArrayRef sizes, c10::ScalarType dtype, at::Tensor& result) const {
  const c10::DimVector order = natural_order(std::ssize(sizes));
  result = allocate(sizes, c10::contiguous_strides(sizes), dtype, c10::kCPU);
  return Epilogue::make(*layer.chain, arguments, {sizes, dtype, order, order}, result, machine);
}

std::optional<Epilogue> LayerCall::into_images(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::MemoryFormat format,
                                               at::Tensor& result) const {
  const c10::DimVector channels_first = natural_order(std::ssize(sizes));
  c10::DimVector channels_last = channels_first;
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const bool is_last = format == c10::MemoryFormat::ChannelsLast;
  // Each operator has its own way with the strides of such a result, and the next convolution goes by those.
  const bool fits_both_layouts = sizes[1] == 1 || c10::multiply_integers(sizes.slice(2)) == 1;
  if (is_last && fits_both_layouts && recipe.operations.size() > 1) {
    return std::nullopt;
  }
  const bool turns = !is_last && recipe.ending == Recipe::Ending::kPassOn && !fits_both_layouts;
  result = allocate(sizes, is_last || turns ? channels_last_strides(sizes) : c10::contiguous_strides(sizes), dtype,
                    c10::kCPU);
  set_turned(result, turns);
  return Epilogue::make(*layer.chain, arguments,
                        {sizes, dtype, channels_last, is_last ? channels_last : channels_first}, result, machine);
}

bool LayerCall::add_bias_and_norm(const at::Tensor& bias, const at::Tensor& result, std::int64_t channel_dim,
                                  Epilogue& epilogue) const {
  const std::int64_t channels = result.size(channel_dim);
  if (!is_vector_or_none(bias, channels, result.scalar_type())) {
    return false;
  }
  const Operands norm = operands(layer.head - 1);
  if (norm.name() != "batch_norm") {
    epilogue.scale_and_shift({}, bias);
    return true;
  }
  const std::array<at::Tensor, 4> vectors{norm.tensor(1), norm.tensor(2), norm.tensor(3), norm.tensor(4)};
  const std::optional<double> epsilon = norm.number(7);
  if (channel_dim != 1 || !epsilon || !(*epsilon > 0) || !vectors[2].defined() || !vectors[3].defined()) {
    return false;
  }
  // A model in bfloat16 may keep its norms in float32.
  const c10::ScalarType dtype = vectors[2].scalar_type() == c10::kFloat ? c10::kFloat : result.scalar_type();
  if (!std::ranges::all_of(vectors, [&](const at::Tensor& each) { return is_vector_or_none(each, channels, dtype); })) {
    return false;
  }
  epilogue.normalise(bias, vectors, *epsilon);
  return true;
}

bool suits_any_layout(const Operands& operands) {
  const std::string_view name = operands.name();
  const std::int64_t axes = operands.tensor(0).defined() ? operands.tensor(0).dim() - 2 : 0;
  if (name.find("pad") != std::string_view::npos) {
    const c10::DimVector amounts = operands.integers(1);
    const bool is_constant = name == "constant_pad_nd" || (name == "pad" && operands.word(2) == "constant");
    // With a negative amount, the result may be a view.
    return (is_constant || std::ssize(amounts) == 2 * axes) &&
           std::ranges::all_of(amounts, [](std::int64_t each) { return each >= 0; });
  }
  // These also take one image without a batch, or further dimensions, but only if that is contiguous.
  if (name.ends_with("3d")) {
    return axes == 3;
  }
  return axes == 2 || !(name.ends_with("2d") || name == "pixel_shuffle");
}

bool suits_layers(const at::Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 && tensor.dim() > 0 &&
         (tensor.scalar_type() == c10::kFloat || tensor.scalar_type() == c10::kBFloat16);
}

bool is_vector_or_none(const at::Tensor& tensor, std::int64_t length, c10::ScalarType dtype) {
  return !tensor.defined() || (tensor.dim() == 1 && tensor.size(0) == length && tensor.scalar_type() == dtype);
}

c10::DimVector natural_order(std::int64_t rank) {
  c10::DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::optional<Tensors> run_layer(const LayerCall& call) {
  // clang-format off
  switch (call.layer.kind) {
    case LayerKind::kLinear: return run_linear(call);
    case LayerKind::kConvolution: return run_convolution(call);
    case LayerKind::kBatchNorm: return run_batch_norm(call);
    case LayerKind::kRmsNorm: return run_rms_norm(call);
    case LayerKind::kSoftmax: return run_softmax(call);
    case LayerKind::kBatchedProduct: return run_batched_product(call);
    case LayerKind::kWrittenAttention: return run_written_attention(call);
    case LayerKind::kAttention: return run_attention(call);
    case LayerKind::kMultiHeadAttention: return run_multi_head_attention(call);
    case LayerKind::kEncoderLayer: return run_encoder_layer(call);
    case LayerKind::kRecurrent: return run_recurrent(call);
    case LayerKind::kLookup: return run_lookup(call);
    case LayerKind::kPooling: return run_pooling(call);
    case LayerKind::kConcatenation: return run_concatenation(call);
    case LayerKind::kAnyLayout: break;
  }
  // clang-format on
  return std::nullopt;
}

}  // namespace cleave::layers
