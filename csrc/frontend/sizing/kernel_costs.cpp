#include "frontend/sizing/kernel_costs.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>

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

std::int64_t parameters_in(c10::ArrayRef<c10::IValue> arguments) {
  std::int64_t parameters = 0;
  for (const c10::IValue& argument : arguments) {
    // The weights are the last list. An LSTM's earlier one holds its state.
    if (argument.isTensorList()) {
      parameters = 0;
      for_each_tensor(argument, [&](const at::Tensor& tensor) { parameters += tensor.numel(); });
    }
  }
  return parameters;
}

/// BLAS takes a matrix whose rows or whose columns are dense. Any other is copied first.
Bytes copy_for_blas(const at::Tensor& matrix) {
  const auto is_dense_along = [&](std::int64_t inner, std::int64_t outer) {
    return (matrix.stride(inner) == 1 || matrix.size(inner) <= 1) &&
           (matrix.stride(outer) >= matrix.size(inner) || matrix.size(outer) <= 1);
  };
  return is_dense_along(-1, -2) || is_dense_along(-2, -1) ? 0 : dense_bytes(matrix);
}

// Each rule gets a call's arguments, of which the first is a plain tensor, and its first result.

KernelCost convolution_cost(const Stack& arguments, const at::Tensor& output) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const std::int64_t positions = arguments[6].toBool() ? input.numel() : output.numel();
  return {contiguous_copy(input), multiply_adds(positions, weight.numel() / std::max<std::int64_t>(weight.size(0), 1))};
}

template <std::size_t kLeft>
KernelCost product_cost(const Stack& arguments, const at::Tensor& output) {
  const at::Tensor& left = arguments[kLeft].toTensor();
  return {copy_for_blas(left) + copy_for_blas(arguments[kLeft + 1].toTensor()),
          multiply_adds(output.numel(), left.size(-1))};
}

Bytes mask_elements(c10::ArrayRef<c10::IValue> arguments) {
  return arguments[3].isTensor() && arguments[3].toTensor().defined() ? arguments[3].toTensor().numel() : 0;
}

KernelCost attention_cost(const Stack& arguments, const at::Tensor& output) {
  const std::int64_t keys = arguments[1].toTensor().size(-2);
  const std::int64_t rows = output.numel() / std::max<std::int64_t>(output.size(-1), 1);
  // Fused kernels keep a number for each row and the mask as floats; the others keep the scores twice.
  const bool is_fused = arguments[0].toTensor().dim() == 4;
  return {4 * (is_fused ? rows + mask_elements(arguments) : 2 * rows * keys), 2 * multiply_adds(output.numel(), keys)};
}

KernelCost multi_head_attention_cost(const Stack& arguments, const at::Tensor& /*output*/) {
  const at::Tensor& input = arguments[0].toTensor();
  const Bytes scores = input.size(0) * arguments[4].toInt() * input.size(1) * input.size(1) * input.element_size();
  return {std::max(6 * dense_bytes(input), (3 * dense_bytes(input)) + scores),
          multiply_adds(input.numel(), (4 * input.size(2)) + (2 * input.size(1)))};
}

KernelCost encoder_layer_cost(const Stack& arguments, const at::Tensor& output) {
  const at::Tensor& input = arguments[0].toTensor();
  const std::int64_t width = input.size(2);
  const std::int64_t hidden = arguments[14].toTensor().size(0);
  const Bytes scores = input.size(0) * arguments[2].toInt() * input.size(1) * input.size(1) * input.element_size();
  const Bytes wide = dense_bytes(output) / std::max<std::int64_t>(width, 1) * hidden;
  return {std::max({7 * dense_bytes(input), (4 * dense_bytes(input)) + scores, (2 * dense_bytes(input)) + wide}),
          multiply_adds(input.numel(), (4 * width) + (2 * input.size(1)) + (2 * hidden))};
}

KernelCost recurrent_cost(const Stack& arguments, const at::Tensor& output) {
  // The temporaries are up to four gates for each output, and the outputs of the layer below.
  return {5 * dense_bytes(output),
          multiply_adds(output.numel() / std::max<std::int64_t>(output.size(-1), 1), parameters_in(arguments))};
}

KernelCost row_wise_cost(const Stack& arguments, const at::Tensor& /*output*/) {
  return {contiguous_copy(arguments[0].toTensor()), 0};
}

using CostRule = KernelCost (*)(const Stack&, const at::Tensor&);

CostRule find_cost_rule(const c10::OperatorHandle& op) {
  static const std::unordered_map<std::string_view, CostRule> kRules{
      {"aten::convolution", convolution_cost},
      {"aten::_convolution", convolution_cost},
      {"aten::mm", product_cost<0>},
      {"aten::bmm", product_cost<0>},
      {"aten::addmm", product_cost<1>},
      {"aten::baddbmm", product_cost<1>},
      {"aten::scaled_dot_product_attention", attention_cost},
      {"aten::_native_multi_head_attention", multi_head_attention_cost},
      {"aten::_transformer_encoder_layer_fwd", encoder_layer_cost},
      {"aten::lstm", recurrent_cost},
      {"aten::gru", recurrent_cost},
      {"aten::native_layer_norm", row_wise_cost},
      {"aten::native_group_norm", row_wise_cost},
      {"aten::col2im", row_wise_cost},
      {"aten::_softmax", row_wise_cost},
      {"aten::_log_softmax", row_wise_cost},
  };
  const auto found = kRules.find(op.operator_name().name);
  return found == kRules.end() ? nullptr : found->second;
}

/// Whether CUDA's flash kernel or its memory-efficient one takes a call of `scaled_dot_product_attention`.
bool has_fused_attention(c10::ArrayRef<c10::IValue> arguments) {
  constexpr std::int64_t kWidestForFlash = 256;
  constexpr std::int64_t kAlignment = 16;  // The bytes of which a head's width must be a multiple.
  const at::Tensor& query = arguments[0].toTensor();
  const at::Tensor& key = arguments[1].toTensor();
  const at::Tensor& value = arguments[2].toTensor();
  const bool is_regular = std::ranges::all_of(std::array{&query, &key, &value}, [&](const at::Tensor* each) {
    return each->dim() == 4 && each->stride(-1) == 1 && each->size(0) == query.size(0);
  });
  if (!is_regular || query.element_size() > 4) {
    return false;
  }
  const bool same_heads = key.size(1) == query.size(1) && value.size(1) == query.size(1);
  const bool fits_flash = query.element_size() == 2 && mask_elements(arguments) == 0 &&
                          (same_heads || arguments.back().toBool()) && query.size(-1) == value.size(-1) &&
                          query.size(-1) <= kWidestForFlash && (!arguments[5].toBool() || query.size(2) == key.size(2));
  const auto is_aligned = [](const at::Tensor& each) { return each.size(-1) * each.element_size() % kAlignment == 0; };
  return fits_flash || (same_heads && is_aligned(query) && is_aligned(value));
}

/// The unfused kernel works in float32 at least. It holds two copies of each operand, with the keys and values repeated
/// for each group of queries, and the scores three times, beside a mask of them.
Bytes unfused_attention_bytes(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& query = arguments[0].toTensor();
  const at::Tensor& key = arguments[1].toTensor();
  const auto batches = [](const at::Tensor& each) {
    return c10::multiply_integers(each.sizes().slice(0, each.dim() - 2));
  };
  const std::int64_t batch = std::max(batches(query), batches(key));
  const std::int64_t width = query.size(-1) + arguments[2].toTensor().size(-1);
  const std::int64_t scores = batch * query.size(-2) * key.size(-2);
  const std::int64_t mask = arguments[5].toBool() ? query.size(-2) * key.size(-2) : mask_elements(arguments);
  const std::int64_t operands = 2 * batch * (query.size(-2) + key.size(-2)) * width;
  return (std::max<Bytes>(query.element_size(), 4) * (operands + (3 * scores) + mask)) + scores;
}

bool starts_with_plain_tensor(c10::ArrayRef<c10::IValue> stack) {
  return !stack.empty() && stack[0].isTensor() && is_plain(stack[0].toTensor());
}

}  // namespace

KernelCost kernel_cost(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const CostRule rule = find_cost_rule(op);
  if (rule == nullptr || !starts_with_plain_tensor(arguments) || !starts_with_plain_tensor(results)) {
    return {};
  }
  return rule(arguments, results[0].toTensor());
}

bool has_cost_rule(const c10::OperatorHandle& op) {
  return find_cost_rule(op) != nullptr;
}

Bytes cuda_temporaries(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.operator_name().name;
  if (!starts_with_plain_tensor(arguments)) {
    return 0;
  }
  if (name == "aten::lstm" || name == "aten::gru" || name == "aten::rnn_tanh" || name == "aten::rnn_relu") {
    return parameters_in(arguments) * arguments[0].toTensor().element_size();
  }
  const bool is_attention = name == "aten::scaled_dot_product_attention" && arguments[0].toTensor().dim() >= 2 &&
                            arguments[1].toTensor().dim() >= 2;
  return is_attention && !has_fused_attention(arguments) ? unfused_attention_bytes(arguments) : 0;
}

}  // namespace cleave
