// Tells which layer a recipe is. The choice of groups and the kernels both ask this.

#include <algorithm>
#include <map>

#include "kernels/layers/layer.h"
#include "kernels/lowering.h"

namespace cleave::layers {
namespace {

using Operation = Recipe::Operation;

bool is_result(const Recipe::Operand& operand, std::size_t operation) {
  return operand.kind == Recipe::Operand::Kind::kResult && operand.index == operation;
}

bool is_literal(const Recipe::Operand& operand, double value) {
  return operand.literal.isScalar() && operand.literal.toScalar().toDouble() == value;
}

bool is_batch_norm(const Operation& operation) {
  return operation.op == "aten::batch_norm" && operation.operands.size() == 9 && is_literal(operation.operands[5], 0);
}

/// Whether an operation takes the result of the one before it first, and no other result.
bool continues(const Recipe& recipe, std::size_t at) {
  const std::vector<Recipe::Operand>& operands = recipe.operations[at].operands;
  return !operands.empty() && is_result(operands[0], at - 1) &&
         std::ranges::count(operands, Recipe::Operand::Kind::kResult, &Recipe::Operand::kind) == 1;
}

bool is_product(const Operation& operation) {
  return (operation.op == "aten::matmul" || operation.op == "aten::bmm") && operation.operands.size() == 2;
}

bool is_softmax(const Operation& operation) {
  return operation.op == "aten::softmax.int" && operation.operands.size() == 3;
}

/// x * rsqrt(mean(x ** 2) + epsilon), as transformers writes it.
bool is_written_rms_norm(const Recipe& recipe) {
  const std::vector<Operation>& all = recipe.operations;
  constexpr std::array<std::pair<std::string_view, std::size_t>, 5> kSteps{
      {{"pow", 2}, {"mean", 4}, {"add", 3}, {"rsqrt", 1}, {"mul", 2}}};
  for (std::size_t at = 0; at < kSteps.size(); ++at) {
    if (at >= all.size() || all[at].name() != kSteps.at(at).first || all[at].operands.size() != kSteps.at(at).second ||
        all[at].op.find("_.") != std::string::npos || (at > 0 && at < 4 && !continues(recipe, at))) {
      return false;
    }
  }
  const Recipe::Operand& x = all[0].operands[0];
  const auto is_x = [&](const Recipe::Operand& each) { return each.kind == x.kind && each.index == x.index; };
  return is_literal(all[0].operands[1], 2) && is_literal(all[1].operands[2], 1) &&
         all[1].operands[3].literal.isNone() && is_literal(all[2].operands[2], 1) &&
         std::ranges::any_of(all[4].operands, is_x) &&
         std::ranges::any_of(all[4].operands, [](const Recipe::Operand& each) { return is_result(each, 3); });
}

/// Such as `sin`. Not one that may return its input, or choose a layout as `clone` does.
bool is_elementwise_without_a_kernel(const Operation& operation) {
  const std::optional<c10::OperatorHandle> found = operation.in_this_torch();
  if (!found || !found->hasTag(at::Tag::pointwise) || operation.results != 1 ||
      found->schema().argumentIndexWithName("memory_format") || found->schema().argumentIndexWithName("out") ||
      (found->schema().hasAnyAliasInfo() && !is_in_place(operation.op))) {
    return false;
  }
  const auto reads_a_result = [](const Recipe::Operand& each) { return each.kind == Recipe::Operand::Kind::kResult; };
  return std::ranges::none_of(operation.operands, reads_a_result) && !lower({{operation}, {0}});
}

/// A product, a chain, a softmax, any casts and idle dropouts, and a product.
std::optional<Layer> match_written_attention(const Recipe& recipe) {
  const std::vector<Operation>& all = recipe.operations;
  const std::size_t softmax = std::ranges::find_if(all, is_softmax) - all.begin();
  if (softmax + 1 >= all.size() || !is_product(all.back())) {
    return std::nullopt;
  }
  for (std::size_t at = softmax; at < all.size(); ++at) {
    const Operation& operation = all[at];
    const bool is_idle =
        (operation.op == "aten::to.dtype" && operation.operands.size() == 5 && operation.operands[1].literal.isInt()) ||
        (operation.op == "aten::dropout" && operation.operands.size() == 3 && is_literal(operation.operands[2], 0));
    if (!continues(recipe, at) || (at != softmax && at + 1 != all.size() && !is_idle)) {
      return std::nullopt;
    }
  }
  Layer layer{LayerKind::kWrittenAttention, all.size(), Chain::make(recipe, 1, softmax), softmax};
  return layer.chain ? std::optional(std::move(layer)) : std::nullopt;
}

}  // namespace

std::optional<LayerKind> kind_of_layer(const Operation& operation) {
  using enum LayerKind;
  static const std::map<std::string_view, LayerKind> kKinds{
      {"aten::linear", kLinear},
      {"aten::addmm", kLinear},
      {"aten::mm", kLinear},
      {"aten::matmul", kBatchedProduct},
      {"aten::bmm", kBatchedProduct},
      {"aten::conv1d", kConvolution},
      {"aten::conv1d.padding", kConvolution},
      {"aten::conv2d", kConvolution},
      {"aten::conv2d.padding", kConvolution},
      {"aten::conv3d", kConvolution},
      {"aten::conv3d.padding", kConvolution},
      {"aten::conv_transpose1d", kConvolution},
      {"aten::conv_transpose2d.input", kConvolution},
      {"aten::_convolution_mode", kConvolution},
      {"aten::convolution", kConvolution},
      {"aten::_convolution", kConvolution},
      {"aten::_convolution.deprecated", kConvolution},
      {"aten::batch_norm", kBatchNorm},
      {"aten::rms_norm", kRmsNorm},
      {"aten::pow.Tensor_Scalar", kRmsNorm},
      {"aten::softmax.int", kSoftmax},
      {"aten::scaled_dot_product_attention", kAttention},
      {"aten::_native_multi_head_attention", kMultiHeadAttention},
      {"aten::_transformer_encoder_layer_fwd", kEncoderLayer},
      {"aten::lstm.input", kRecurrent},
      {"aten::gru.input", kRecurrent},
      {"aten::embedding_bag", kLookup},
      {"aten::embedding_bag.padding_idx", kLookup},
      {"aten::max_pool2d", kPooling},
      {"aten::avg_pool2d", kPooling},
      {"aten::max_pool3d", kPooling},
      {"aten::avg_pool3d", kPooling},
      {"aten::adaptive_avg_pool2d", kPooling},
      {"aten::mean.dim", kPooling},
      {"aten::cat", kConcatenation},
      {"aten::concat", kConcatenation},
      {"aten::constant_pad_nd", kAnyLayout},
      {"aten::reflection_pad2d", kAnyLayout},
      {"aten::replication_pad2d", kAnyLayout},
      {"aten::pad", kAnyLayout},
      {"aten::prelu", kAnyLayout},
      {"aten::pixel_shuffle", kAnyLayout},
      {"aten::upsample_nearest2d", kAnyLayout},
      {"aten::upsample_nearest2d.vec", kAnyLayout},
      {"aten::upsample_bilinear2d", kAnyLayout},
      {"aten::upsample_bilinear2d.vec", kAnyLayout},
  };
  if (const auto found = kKinds.find(operation.op); found != kKinds.end()) {
    return found->second;
  }
  return is_elementwise_without_a_kernel(operation) ? std::optional(kAnyLayout) : std::nullopt;
}

std::vector<std::size_t> packed_operands(const Operation& operation) {
  const std::optional<LayerKind> kind = kind_of_layer(operation);
  if (kind == LayerKind::kMultiHeadAttention) {
    return {5, 7};
  }
  if (kind == LayerKind::kEncoderLayer) {
    return {3, 5, 14, 16};
  }
  if (kind == LayerKind::kRecurrent || operation.op == "aten::addmm") {
    return {2};
  }
  if (kind == LayerKind::kLinear || kind == LayerKind::kConvolution) {
    return {1};
  }
  return {};
}

std::optional<Layer> match_layer(const Recipe& recipe) {
  using enum LayerKind;
  const std::vector<Operation>& all = recipe.operations;
  const std::optional<LayerKind> kind = kind_of_layer(all.front());
  if (!kind || recipe.ending == Recipe::Ending::kKeep) {
    return std::nullopt;
  }
  if (kind == kMultiHeadAttention || kind == kEncoderLayer || kind == kRecurrent) {
    return all.size() == 1 ? std::optional(Layer{*kind}) : std::nullopt;
  }
  if (recipe.outputs != std::vector{all.size() - 1}) {
    return std::nullopt;
  }
  if (kind == kAttention || kind == kLookup || keeps_layouts(kind)) {
    return all.size() == 1 ? std::optional(Layer{*kind}) : std::nullopt;
  }
  if (kind == kBatchedProduct && std::ranges::any_of(all, is_softmax)) {
    return match_written_attention(recipe);
  }

  Layer layer{*kind};
  if ((kind == kLinear || kind == kConvolution) && all.size() > 1 && is_batch_norm(all[1]) && continues(recipe, 1)) {
    layer.head = 2;
  } else if (all.front().name() == "pow") {
    layer.head = 5;
  }
  if ((kind == kBatchNorm && !is_batch_norm(all.front())) || (layer.head == 5 && !is_written_rms_norm(recipe))) {
    return std::nullopt;
  }
  layer.chain = Chain::make(recipe, layer.head, all.size());
  return layer.chain ? std::optional(std::move(layer)) : std::nullopt;
}

}  // namespace cleave::layers
