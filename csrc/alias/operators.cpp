#include "alias/operators.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Node;
using Names = std::unordered_set<std::string_view>;

std::string_view declared_name(const Node* node, std::size_t input) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && input < schema->arguments().size() ? std::string_view(schema->arguments()[input].name())
                                                                 : std::string_view();
}

bool has_part(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

}  // namespace

bool depends_on_layout(const Node* node) {
  static const Names kNames{"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter",
                            "set_",       "resize_",     "resize_as_",      "_reshape_alias"};
  return asks_for_layout(node) || kNames.contains(short_name(node));
}

bool asks_for_identity(const Node* node) {
  return short_name(node) == "id" || short_name(node) == "is_leaf" || node->kind() == c10::prim::grad ||
         ((short_name(node) == "__is__" || short_name(node) == "__isnot__") && !node->input(0)->mustBeNone() &&
          !node->input(1)->mustBeNone());
}

bool switches_grad_mode(const Node* node) {
  if (node->kind() == c10::prim::Enter || node->kind() == c10::prim::Exit) {
    return has_part(node->input(0)->type()->annotation_str(), ".grad_mode.");
  }
  return short_name(node) == "set_grad_enabled";
}

bool makes_overlapping_view(const Node* node) {
  static const Names kNames{"expand",   "expand_as", "broadcast_to", "broadcast_tensors",
                            "meshgrid", "unfold",    "as_strided"};
  return kNames.contains(short_name(node));
}

bool secretly_aliases(const Node* node, std::size_t input) {
  // clang-format off
  static const Names kFirstInput{
      "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as", "atleast_1d", "atleast_2d",
      "atleast_3d", "broadcast_tensors", "meshgrid", "cartesian_prod", "unsafe_split", "unsafe_chunk", "_unsafe_view",
      "to_dense", "unsafe_split_with_sizes", "sum_to_size", "conj_physical", "lift", "dequantize",
      "_grad_sum_to_size", "_reshape_from_tensor", "flatten_dense_tensors", "unflatten_dense_tensors", "_to_cpu",
      "_pack_sequence", "_saturate_weight_to_fp16", "to_dense_backward", "to_mkldnn_backward", "cumprod_backward",
      "_remove_batch_dim", "data"};
  // clang-format on
  const std::string_view name = short_name(node);
  if (name == "einsum") {  // With one operand it may be a permutation or a diagonal.
    const Node* list = node->input(1)->node();
    return list->kind() != c10::prim::ListConstruct || list->inputs().size() == 1;
  }
  return name == "set_" || name == "set" || name == "set_data" || name.starts_with("_cast_") ||
         (input == 0 && kFirstInput.contains(name));
}

bool secretly_writes(const Node* node, std::size_t input) {
  const std::string_view name = short_name(node);
  if (!declared_name(node, input).starts_with("running_") ||
      !(has_part(name, "batch_norm") || name == "instance_norm")) {
    return false;
  }
  for (std::size_t i = 0; i < node->inputs().size(); ++i) {
    if (declared_name(node, i) == "training" || declared_name(node, i) == "use_input_stats") {
      return torch::jit::constant_as<bool>(node->input(i)).value_or(true);
    }
  }
  return !has_part(name, "no_training");
}

bool communicates(const Node* node) {
  const std::string_view name = node->kind().toQualString();
  return has_part(name.substr(0, name.find("::")), "c10d") || name.starts_with("prim::rpc_");
}

bool is_undeclared(const Node* node) {
  const torch::jit::Operator* op = node->maybeOperator();
  return op != nullptr && !node->kind().is_aten() && !node->kind().is_prim() &&
         op->aliasAnalysisKind() == c10::AliasAnalysisKind::CONSERVATIVE;
}

bool is_scalar_arithmetic(const Node* node) {
  // clang-format off
  static const Names kNames{
      "add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_", "neg", "pow", "sqrt", "rsqrt", "reciprocal",
      "ceil", "floor", "fmod", "abs", "remainder", "floor_divide", "floor_divide_", "eq", "ne", "lt", "le", "gt",
      "ge", "detach", "Int", "Float", "Bool", "item", "IntImplicit", "FloatImplicit", "ScalarImplicit"};
  // clang-format on
  return kNames.contains(short_name(node));
}

bool takes_host_scalar(const Node* node, std::size_t input) {
  static const Names kNames{"add",  "add_", "sub", "sub_", "mul", "mul_", "div",
                            "div_", "eq",   "ne",  "lt",   "le",  "gt",   "ge"};
  return input == 1 && kNames.contains(short_name(node));
}

bool takes_host_tensor(const Node* node, std::size_t input) {
  const std::string_view argument = declared_name(node, input);
  return node->kind().is_aten() && (argument == "batch_sizes" || argument == "tensor_indices_or_sections" ||
                                    (argument == "lengths" && short_name(node) == "_pack_padded_sequence") ||
                                    (argument == "shape" && short_name(node) == "_reshape_from_tensor"));
}

bool makes_host_tensor(const Node* node, std::size_t output) {
  const std::string_view name = short_name(node);
  if (name == "_pack_padded_sequence" || name == "_pad_packed_sequence" || name == "_pack_sequence") {
    return output == 1;
  }
  return name == "_shape_as_tensor" || name == "_to_cpu" || name.starts_with("_nested_tensor_s");
}

bool runs_on_host_only(const Node* node) {
  const std::string_view name = short_name(node);
  return has_part(name, "quantized") || name.starts_with("quantize_per") || name.starts_with("to_sparse") ||
         name.starts_with("sparse_") || name == "to_mkldnn" ||
         std::ranges::any_of(node->inputs(), [](const auto* input) { return is_native_class(input->type()); });
}

bool returns_plain_tensors(const Node* node) {
  const std::string_view name = short_name(node);
  if (name.starts_with("quantized::")) {
    return has_part(name, "dynamic") || has_part(name, "embedding");
  }
  static const Names kNames{"dequantize", "int_repr",   "to_dense",       "mm",           "addmm",
                            "matmul",     "_sparse_mm", "quantized_lstm", "quantized_gru"};
  return kNames.contains(name) || !(node->kind().is_aten() || node->kind().is_prim()) ||
         node->kind() == c10::prim::CallMethod;
}

bool returns_on_its_device(const Node* node) {
  const std::string_view name = short_name(node);
  return (node->kind().is_aten() || is_fused(name)) && !has_part(name, "_pack") && name != "pin_memory" &&
         !makes_host_tensor(node, 0) && !takes_gradient(node);
}

}  // namespace cleave
