// The one operator that is the fast path of nn.TransformerEncoderLayer. It runs as the groups that it consists of.

#include <fmt/format.h>

#include "kernels/group.h"

namespace cleave::layers {
namespace {

/// The places of the operands. Each bias follows its weight.
enum EncoderOperand : std::uint8_t {
  // clang-format off
  kInput = 0, kEmbedding = 1, kHeads = 2, kQkvWeight = 3, kOutWeight = 5, kUsesGelu = 7, kNormsFirst = 8, kEpsilon = 9,
  kFirstNorm = 10, kSecondNorm = 12, kUpWeight = 14, kDownWeight = 16, kMask = 18,
  // clang-format on
};

bool has_fitting_weights(const Operands& operands, std::int64_t width) {
  const auto has_sizes = [&](std::size_t at, c10::IntArrayRef sizes) {
    const at::Tensor& tensor = operands.tensor(at);
    return suits_layers(tensor) && tensor.scalar_type() == c10::kFloat && tensor.sizes() == sizes;
  };
  const auto fits = [&](std::size_t at, c10::IntArrayRef sizes) {
    return has_sizes(at, sizes) && has_sizes(at + 1, sizes[0]);
  };
  const std::int64_t inner = suits_layers(operands.tensor(kUpWeight)) ? operands.tensor(kUpWeight).size(0) : 0;
  return fits(kQkvWeight, {3 * width, width}) && fits(kOutWeight, {width, width}) && fits(kFirstNorm, {width}) &&
         fits(kSecondNorm, {width}) && fits(kUpWeight, {inner, width}) && fits(kDownWeight, {width, inner});
}

}  // namespace

std::optional<Tensors> run_encoder_layer(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(kInput);
  const auto heads = static_cast<std::int64_t>(operands.number(kHeads).value_or(0));
  if (!suits_layers(input) || input.scalar_type() != c10::kFloat || input.dim() != 3 || !operands.is_none(kMask) ||
      operands.number(kEmbedding) != input.size(2) || heads < 1 || input.size(2) % heads != 0 ||
      !has_fitting_weights(operands, input.size(2))) {
    return std::nullopt;
  }
  // A group's tensors are the given ones, and then the weights at `places`, each with its bias.
  const auto run = [&](const std::string& operations, Tensors tensors, std::initializer_list<std::size_t> places) {
    for (const std::size_t at : places) {
      tensors.append({operands.tensor(at), operands.tensor(at + 1)});
    }
    return FusedKernel::of("1;aten::" + operations)({std::move(tensors)}, call.machine).front();
  };
  const auto norm = [&](const at::Tensor& x, std::size_t which) {
    return run(
        fmt::format("layer_norm t0 [{}] t1 t2 d{} True;arena s0", x.size(2), operands.number(kEpsilon).value_or(0)),
        {x}, {which});
  };
  const auto add_attention = [&](const at::Tensor& x, const at::Tensor& residual) {
    return run(fmt::format("_native_multi_head_attention*2 t0 t0 t0 {} {} t1 t2 t3 t4 None False True None;return s0",
                           x.size(2), heads),
               {x}, {kQkvWeight, kOutWeight})
        .add_(residual);
  };
  const auto add_feed_forward = [&](const at::Tensor& x, const at::Tensor& residual) {
    const char* const activation = operands.number(kUsesGelu) == 0 ? "relu s0" : "gelu s0 wnone";
    const at::Tensor inner = run(fmt::format("linear t0 t1 t2;aten::{};return s1", activation), {x}, {kUpWeight});
    return run("linear t0 t2 t3;aten::add_.Tensor s0 t1 1;return s1", {inner, residual}, {kDownWeight});
  };
  if (operands.number(kNormsFirst) != 0) {
    const at::Tensor middle = add_attention(norm(input, kFirstNorm), input);
    return Tensors{add_feed_forward(norm(middle, kSecondNorm), middle)};
  }
  const at::Tensor middle = norm(add_attention(input, input), kFirstNorm);
  return Tensors{norm(add_feed_forward(middle, middle), kSecondNorm)};
}

}  // namespace cleave::layers
