#include "frontend/sizing/cuda_equivalents.h"

#include <ATen/ops/affine_grid_generator.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/grid_sampler.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros_like.h>

#include <string_view>

namespace cleave {
namespace {

using torch::jit::Stack;

/// A call's arguments by name. One that the operator lacks is None.
class NamedArguments {
 public:
  NamedArguments(const c10::FunctionSchema& schema, const Stack& stack) : schema_(schema), stack_(stack) {}

  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> at = schema_.argumentIndexWithName(name);
    return at ? stack_[*at] : c10::IValue();
  }

 private:
  const c10::FunctionSchema& schema_;
  const Stack& stack_;
};

at::Tensor plain_convolution(std::string_view name, const NamedArguments& given) {
  const at::Tensor input = given["self"].toTensor();
  const bool transposed = !given["output_padding"].isNone();
  at::Tensor output =
      at::convolution(input, given["weight"].toTensor(), given["bias"].toOptional<at::Tensor>(),
                      given["stride"].toIntVector(), given["padding"].toIntVector(), given["dilation"].toIntVector(),
                      transposed, transposed ? given["output_padding"].toIntVector() : std::vector<std::int64_t>{0},
                      given["groups"].toOptional<std::int64_t>().value_or(input.size(1)));
  if (given["z"].isTensor()) {
    output.add_(given["z"].toTensor(), given["alpha"].toOptional<at::Scalar>().value_or(1));
  }
  return name.ends_with("relu") ? output.relu_() : output;
}

/// The leading results of the equivalent, or none if there is no equivalent.
Stack equivalent_results(const c10::FunctionSchema& schema, const Stack& stack) {
  const std::string_view name = std::string_view(schema.name()).substr(schema.name().find("::") + 2);
  const NamedArguments given(schema, stack);
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has("convolution") || has("conv_depthwise")) {
    return {plain_convolution(name, given)};
  }
  if (name == "cudnn_batch_norm" || name == "miopen_batch_norm") {
    const auto optional = [&](std::string_view key) { return given[key].toOptional<at::Tensor>(); };
    const auto [output, mean, deviation] = at::native_batch_norm(
        stack[0].toTensor(), optional("weight"), optional("bias"), optional("running_mean"), optional("running_var"),
        given["training"].toBool(), given["exponential_average_factor"].toDouble(), given["epsilon"].toDouble());
    return {output, mean, deviation};
  }
  if (name.starts_with("_scaled_dot_product_") && schema.overload_name().empty()) {
    const at::Tensor& query = stack[0].toTensor();
    return {at::scaled_dot_product_attention(query, stack[1].toTensor(), stack[2].toTensor(),
                                             given["attn_bias"].toOptional<at::Tensor>(), 0,
                                             given["is_causal"].toBool(), given["scale"].toOptional<double>(),
                                             /*enable_gqa=*/query.size(1) != stack[1].toTensor().size(1)),
            at::zeros_like(query.select(-1, 0), at::kFloat)};
  }
  if (name == "cudnn_grid_sampler") {
    return {at::grid_sampler(stack[0].toTensor(), stack[1].toTensor(), 0, 0, /*align_corners=*/true)};
  }
  if (name == "cudnn_affine_grid_generator") {
    const std::array sizes{stack[1].toInt(), stack[2].toInt(), stack[3].toInt(), stack[4].toInt()};
    return {at::affine_grid_generator(stack[0].toTensor(), sizes, /*align_corners=*/true)};
  }
  if (name == "_fused_dropout") {
    return {stack[0].toTensor().clone(), at::ones_like(stack[0].toTensor(), at::kByte)};
  }
  if (schema.overload_name() == "dtype" && name.ends_with("mm")) {
    const bool adds = !given["beta"].isNone();
    const at::Tensor product = at::matmul(stack[adds ? 1 : 0].toTensor(), stack[adds ? 2 : 1].toTensor())
                                   .to(given["out_dtype"].toScalarType());
    return {adds ? product.mul_(given["alpha"].toScalar()).add_(stack[0].toTensor(), given["beta"].toScalar())
                 : product};
  }
  return {};
}

}  // namespace

bool run_cuda_equivalent(const c10::OperatorHandle& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || schema.is_mutable() ||
      schema.name().find("backward") != std::string::npos) {
    return false;
  }
  Stack results = equivalent_results(schema, stack);
  if (results.empty()) {
    return false;
  }
  while (results.size() < schema.returns().size()) {  // The rest is for the backward pass.
    const bool is_number = schema.returns()[results.size()].type()->kind() != c10::TypeKind::TensorType;
    results.push_back(is_number ? c10::IValue(0) : c10::IValue(at::empty({0}, results[0].toTensor().options())));
  }
  stack = std::move(results);
  return true;
}

}  // namespace cleave
