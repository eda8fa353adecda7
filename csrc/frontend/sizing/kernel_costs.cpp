#include "frontend/sizing/kernel_costs.h"

#include <algorithm>
#include <string_view>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Stack;

Bytes contiguous_copy(const at::Tensor& input) {
  return input.is_contiguous(input.suggest_memory_format()) ? 0 : dense_bytes(input);
}

double multiply_adds(std::int64_t results, std::int64_t terms) {
  return 2.0 * static_cast<double>(results) * static_cast<double>(terms);
}

KernelCost recurrent_cost(const Stack& arguments, const at::Tensor& output) {
  std::int64_t parameters = 0;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList()) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) { parameters += tensor.numel(); });
    }
  }
  // The temporaries are up to four gates for each output, and the outputs of the layer below.
  return {5 * dense_bytes(output),
          multiply_adds(output.numel() / std::max<std::int64_t>(output.size(-1), 1), parameters)};
}

}  // namespace

KernelCost kernel_cost(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const auto is_sized = [](const Stack& stack) {
    return !stack.empty() && stack[0].isTensor() && is_plain(stack[0].toTensor());
  };
  const std::string_view full_name = op.operator_name().name;
  if (!is_sized(arguments) || !is_sized(results) || !full_name.starts_with("aten::")) {
    return {};
  }
  const std::string_view name = full_name.substr(full_name.rfind(':') + 1);
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& output = results[0].toTensor();
  if (name == "convolution" || name == "_convolution") {
    const at::Tensor& weight = arguments[1].toTensor();
    const std::int64_t positions = arguments[6].toBool() ? input.numel() : output.numel();
    return {contiguous_copy(input),
            multiply_adds(positions, weight.numel() / std::max<std::int64_t>(weight.size(0), 1))};
  }
  if (name == "mm" || name == "bmm") {
    return {0, multiply_adds(output.numel(), input.size(-1))};
  }
  if (name == "addmm" || name == "baddbmm") {
    return {0, multiply_adds(output.numel(), arguments[1].toTensor().size(-1))};
  }
  if (name == "scaled_dot_product_attention") {
    const std::int64_t keys = arguments[1].toTensor().size(-2);
    const std::int64_t rows = output.numel() / std::max<std::int64_t>(output.size(-1), 1);
    // Fused kernels keep a number for each row and the mask as floats; the others keep the scores twice.
    const Bytes mask =
        arguments[3].isTensor() && arguments[3].toTensor().defined() ? arguments[3].toTensor().numel() : 0;
    return {4 * (input.dim() == 4 ? rows + mask : 2 * rows * keys), 2 * multiply_adds(output.numel(), keys)};
  }
  if (name == "_native_multi_head_attention") {
    const Bytes scores = input.size(0) * arguments[4].toInt() * input.size(1) * input.size(1) * input.element_size();
    return {std::max(6 * dense_bytes(input), (3 * dense_bytes(input)) + scores),
            multiply_adds(input.numel(), (4 * input.size(2)) + (2 * input.size(1)))};
  }
  if (name == "lstm" || name == "gru") {
    return recurrent_cost(arguments, output);
  }
  if (name == "native_layer_norm" || name == "native_group_norm" || name == "_softmax" || name == "_log_softmax") {
    return {contiguous_copy(input), 0};
  }
  return {};
}

}  // namespace cleave
