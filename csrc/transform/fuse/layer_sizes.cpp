#include "transform/fuse/layer_sizes.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "kernels/layers/images.h"
#include "kernels/layers/matrices.h"

namespace cleave {
namespace {

using layers::LayerKind;

std::size_t unknown_ints(const Recipe::Operation& operation) {
  return Recipe{{operation}, {0}}.count(Recipe::Operand::Kind::kInt);
}

/// A convolution's input with its border. A transposed one also has one image's shares, and one on a single line has
/// all of that line's sums at once.
std::int64_t floats_in_copies(const layers::Convolution& convolution, const Signature& signature, bool knows_padding) {
  auto input = layers::in_two_dimensions(signature.first[0].sizes);
  const auto result = layers::in_two_dimensions(signature.second.at(0).sizes);
  const auto [height, width] = convolution.window.size;
  const std::int64_t line = result[2] == 1 ? result[1] * result[3] : 0;
  if (convolution.is_transposed) {
    return c10::multiply_integers(input) + (input[2] * input[3] * height * width * result[1]) + line;
  }
  for (const std::size_t axis : {0, 1}) {
    const std::int64_t window = convolution.window.size.at(axis);
    std::int64_t& size = input.at(2 + axis);
    size = knows_padding ? size + (2 * convolution.window.padding.at(axis))
                         : std::max(size + window, result.at(2 + axis)) + window;
  }
  if (const std::optional<layers::Window>& frames = convolution.through_frames) {
    input[0] *= signature.first[0].sizes[2] + (2 * (knows_padding ? frames->padding[1] : frames->size[1]));
  }
  return c10::multiply_integers(input) + line;
}

}  // namespace

std::optional<layers::Convolution> convolution_in(const Recipe::Operation& operation, const Signature& signature) {
  Arguments ones{Tensors(1)};
  ones.ints.assign(unknown_ints(operation), 1);
  return signature.first.size() >= 2
             ? layers::convolution_of({operation, ones}, signature.first[0].sizes, signature.first[1].sizes)
             : std::nullopt;
}

LayerMemory memory_of_layer(const Recipe::Operation& first, const Signature& signature) {
  const auto& [inputs, outputs] = signature;
  const auto as_floats = [](const TensorInfo& each) {
    return Bytes{sizeof(float)} * c10::multiply_integers(each.sizes);
  };
  const std::optional<LayerKind> kind = layers::kind_of_layer(first);
  if (const std::optional<layers::Convolution> convolution =
          kind == LayerKind::kConvolution ? convolution_in(first, signature) : std::nullopt) {
    return {Bytes{sizeof(float)} * layers::packed_size(*convolution),
            Bytes{sizeof(float)} * floats_in_copies(*convolution, signature, unknown_ints(first) == 0)};
  }
  const bool is_addmm = first.name() == "addmm";
  const TensorInfo& input = inputs.at(is_addmm ? 1 : 0);
  if (input.dtype != "float32") {
    return {0, as_floats(input) + as_floats(outputs.at(0))};
  }
  const bool is_product = kind == LayerKind::kLinear || (first.name() == "matmul" && inputs.back().sizes.size() == 2);
  const bool has_weights = is_product || kind == LayerKind::kMultiHeadAttention || kind == LayerKind::kEncoderLayer ||
                           kind == LayerKind::kRecurrent;
  if (!has_weights) {
    return {};
  }
  const bool has_columns_first = !is_product || first.name() == "linear";
  LayerMemory memory;
  for (const TensorInfo& weight : std::span(inputs).subspan(is_addmm ? 2 : 1)) {
    if (weight.sizes.size() == 2) {
      memory.packed += Bytes{sizeof(float)} * layers::packed_size(weight.sizes[has_columns_first ? 1 : 0],
                                                                  weight.sizes[has_columns_first ? 0 : 1]);
    }
  }
  return memory;
}

}  // namespace cleave
