#include "frontend/sizing/packed_flops.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Stack;

enum class Layer : std::uint8_t { kOther, kProduct, kConvolution, kRecurrent, kRecurrentCell };

bool has_part(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

/// Each backend has a family of operators for a layer, such as linear, linear_relu and linear_relu_dynamic_fp16. New
/// members come with most releases, so they are told by the parts of their names.
Layer layer_of(std::string_view name) {
  constexpr std::array kProducts{"aten::_int_mm",
                                 "aten::_scaled_mm",
                                 "aten::_weight_int4pack_mm",
                                 "aten::_weight_int8pack_mm",
                                 "aten::_dyn_quant_matmul_4bit",
                                 "quantized::matmul",
                                 "quantized::int4mm"};
  constexpr std::array kBackends{
      "quantized::", "_quantized::", "sparse::", "onednn::", "mkldnn::", "mkl::", "aten::quantized_", "aten::mkldnn_"};
  const auto starts_it = [&](std::string_view start) { return name.starts_with(start); };
  if (std::ranges::any_of(kProducts, starts_it)) {
    return Layer::kProduct;
  }
  const bool only_prepares_weights = has_part(name, "pack") || has_part(name, "reorder");
  if (std::ranges::none_of(kBackends, starts_it) || only_prepares_weights || has_part(name, "backward")) {
    return Layer::kOther;
  }
  if (has_part(name, "_cell")) {
    return Layer::kRecurrentCell;
  }
  if (has_part(name, "lstm") || has_part(name, "gru")) {
    return Layer::kRecurrent;
  }
  if (has_part(name, "conv")) {
    return Layer::kConvolution;
  }
  return has_part(name, "linear") ? Layer::kProduct : Layer::kOther;
}

/// How many vectors a tensor has along one of its dimensions.
double vectors_in(const at::Tensor& tensor, std::int64_t dimension) {
  return static_cast<double>(tensor.numel()) / static_cast<double>(std::max<std::int64_t>(tensor.size(dimension), 1));
}

std::int64_t filter_elements(const c10::OperatorHandle& op, const Stack& arguments) {
  for (const char* name : {"packed_weight", "weight", "qw", "W"}) {
    const std::optional<int> slot = op.schema().argumentIndexWithName(name);
    if (!slot) {
      continue;
    }
    const c10::IValue& weight = arguments[*slot];
    if (weight.isTensor()) {
      return weight.toTensor().numel();
    }
    if (torch::jit::Function* unpack =
            weight.isObject() ? weight.toObjectRef().type()->findMethod("unpack") : nullptr) {
      return items_of((*unpack)({weight}))[0].toTensor().numel();  // It gives the filters and the bias.
    }
  }
  return 0;
}

std::int64_t gates_of(std::string_view name) {
  if (has_part(name, "lstm")) {
    return 4;
  }
  return has_part(name, "gru") ? 3 : 1;
}

/// The weights of all layers and directions. `state` is the last hidden state, as [layers * directions, batch, width].
std::int64_t recurrent_weights(std::int64_t gates, const at::Tensor& input, const at::Tensor& output,
                               const at::Tensor& state) {
  const std::int64_t width = state.size(-1);
  const std::int64_t in_first_layer = output.size(-1) / std::max<std::int64_t>(width, 1);
  const std::int64_t in_later_layers = state.size(0) - in_first_layer;
  return gates * width * ((in_first_layer * (input.size(-1) + width)) + (in_later_layers * (output.size(-1) + width)));
}

bool starts_with_an_array(const Stack& stack) {
  if (stack.empty() || !stack[0].isTensor()) {
    return false;
  }
  const at::Tensor& tensor = stack[0].toTensor();
  return tensor.defined() && !tensor.is_nested() && tensor.dim() > 0;
}

}  // namespace

double packed_flops(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const std::string& name = op.operator_name().name;
  const Layer layer = layer_of(name);
  if (layer == Layer::kOther || !starts_with_an_array(arguments) || !starts_with_an_array(results)) {
    return 0;
  }
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& output = results[0].toTensor();
  // Each layer multiplies all its weights with each of some vectors.
  double vectors = vectors_in(output, -1);
  std::int64_t weights = 0;
  if (layer == Layer::kProduct) {
    weights = input.size(-1) * output.size(-1);
  } else if (layer == Layer::kConvolution) {
    vectors = vectors_in(has_part(name, "transpose") ? input : output, 1);
    weights = filter_elements(op, arguments);
  } else if (layer == Layer::kRecurrent) {
    weights = recurrent_weights(gates_of(name), input, output, results[1].toTensor());
  } else {
    weights = gates_of(name) * output.size(-1) * (input.size(-1) + output.size(-1));
  }
  return 2 * vectors * static_cast<double>(weights);
}

}  // namespace cleave
