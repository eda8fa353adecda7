#include "analysis/operators.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "analysis/values.h"

namespace cleave {
namespace {

using torch::jit::Node;
using Names = std::unordered_set<std::string_view>;

/// The operator's name without `aten::` or `prim::`. Other namespaces stay, so custom operators match no table.
std::string_view name_of(const Node* node) {
  return node->kind().is_aten() || node->kind().is_prim() ? node->kind().toUnqualString() : node->kind().toQualString();
}

std::string_view declared_name(const Node* node, std::size_t input) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && input < schema->arguments().size() ? std::string_view(schema->arguments()[input].name())
                                                                 : std::string_view();
}

bool has_part(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

bool declares_tensors(const c10::TypePtr& type) {
  const c10::TypeKind kind = type->kind();
  return is_tensor(type) || ((kind == c10::TypeKind::ListType || kind == c10::TypeKind::OptionalType) &&
                             declares_tensors(type->containedType(0)));
}

bool asks_for_layout(const Node* node) {
  static const Names kNames{"stride", "storage_offset", "is_contiguous", "is_set_to"};
  return kNames.contains(name_of(node));
}

}  // namespace

bool computes_on_tensors(const Node* node) {
  static const Names kQueries{
      "size",       "dim",           "numel",           "len",           "shape",        "dtype",
      "layout",     "requires_grad", "element_size",    "itemsize",      "nbytes",       "is_floating_point",
      "is_complex", "is_signed",     "is_sparse",       "is_sparse_csr", "is_quantized", "is_nested",
      "is_mkldnn",  "is_leaf",       "is_same_size",    "result_type",   "NumToTensor",  "_size_if_not_equal",
      "sym_size",   "sym_numel",     "_shape_as_tensor"};
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || kQueries.contains(name_of(node)) || asks_for_device(node) || asks_for_layout(node) ||
      name_of(node).starts_with("__is") || node->kind() == c10::prim::grad) {
    return false;
  }
  const auto is_dict = [](const c10::Argument& each) { return each.type()->kind() == c10::TypeKind::DictType; };
  const auto is_data = [](const c10::Argument& each) { return declares_tensors(each.type()); };
  if (node->kind().is_aten() && std::ranges::any_of(schema->arguments(), is_dict)) {
    return false;
  }
  return std::ranges::any_of(schema->arguments(), is_data) || std::ranges::any_of(schema->returns(), is_data);
}

bool asks_for_device(const Node* node) {
  static const Names kNames{"device", "is_cuda", "is_cpu", "is_xpu", "is_mps", "is_xla", "is_meta", "get_device"};
  return node->inputs().size() == 1 && is_tensor(node->input()->type()) && kNames.contains(name_of(node));
}

bool depends_on_layout(const Node* node) {
  static const Names kNames{"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter",
                            "set_",       "resize_",     "resize_as_",      "_reshape_alias"};
  return asks_for_layout(node) || kNames.contains(name_of(node));
}

bool asks_for_identity(const Node* node) {
  return name_of(node) == "id" || name_of(node) == "is_leaf" || node->kind() == c10::prim::grad ||
         ((name_of(node) == "__is__" || name_of(node) == "__isnot__") && !node->input(0)->mustBeNone() &&
          !node->input(1)->mustBeNone());
}

bool takes_gradient(const Node* node) {
  return node->kind().is_aten() && (name_of(node) == "grad" || name_of(node) == "backward");
}

bool switches_grad_mode(const Node* node) {
  if (node->kind() == c10::prim::Enter || node->kind() == c10::prim::Exit) {
    return has_part(node->input(0)->type()->annotation_str(), ".grad_mode.");
  }
  return name_of(node) == "set_grad_enabled";
}

bool makes_overlapping_view(const Node* node) {
  static const Names kNames{"expand",   "expand_as", "broadcast_to", "broadcast_tensors",
                            "meshgrid", "unfold",    "as_strided"};
  return kNames.contains(name_of(node));
}

bool always_makes_a_view(const Node* node) {
  static const Names kNames{"transpose", "t",      "view",  "permute", "select", "slice",  "unsqueeze",
                            "squeeze",   "expand", "split", "chunk",   "unbind", "narrow", "detach"};
  return kNames.contains(name_of(node));
}

bool secretly_aliases(const Node* node, std::size_t input) {
  static const Names kFirstInput{"dropout",
                                 "feature_dropout",
                                 "alpha_dropout",
                                 "feature_alpha_dropout",
                                 "type_as",
                                 "atleast_1d",
                                 "atleast_2d",
                                 "atleast_3d",
                                 "broadcast_tensors",
                                 "meshgrid",
                                 "cartesian_prod",
                                 "unsafe_split",
                                 "unsafe_chunk",
                                 "_unsafe_view",
                                 "to_dense",
                                 "unsafe_split_with_sizes",
                                 "sum_to_size",
                                 "conj_physical",
                                 "lift",
                                 "dequantize",
                                 "_grad_sum_to_size",
                                 "_reshape_from_tensor",
                                 "flatten_dense_tensors",
                                 "unflatten_dense_tensors",
                                 "_to_cpu",
                                 "_pack_sequence",
                                 "_saturate_weight_to_fp16",
                                 "to_dense_backward",
                                 "to_mkldnn_backward",
                                 "cumprod_backward",
                                 "_remove_batch_dim",
                                 "data"};
  const std::string_view name = name_of(node);
  if (name == "einsum") {  // With one operand it may be a permutation or a diagonal.
    const Node* list = node->input(1)->node();
    return list->kind() != c10::prim::ListConstruct || list->inputs().size() == 1;
  }
  return name == "set_" || name == "set" || name == "set_data" || name.starts_with("_cast_") ||
         (input == 0 && kFirstInput.contains(name));
}

bool secretly_writes(const Node* node, std::size_t input) {
  const std::string_view name = name_of(node);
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
  static const Names kNames{"add",
                            "add_",
                            "sub",
                            "sub_",
                            "rsub",
                            "mul",
                            "mul_",
                            "div",
                            "div_",
                            "neg",
                            "pow",
                            "sqrt",
                            "rsqrt",
                            "reciprocal",
                            "ceil",
                            "floor",
                            "fmod",
                            "abs",
                            "remainder",
                            "floor_divide",
                            "floor_divide_",
                            "eq",
                            "ne",
                            "lt",
                            "le",
                            "gt",
                            "ge",
                            "detach",
                            "Int",
                            "Float",
                            "Bool",
                            "item",
                            "IntImplicit",
                            "FloatImplicit",
                            "ScalarImplicit"};
  return kNames.contains(name_of(node));
}

bool takes_host_scalar(const Node* node, std::size_t input) {
  static const Names kNames{"add",  "add_", "sub", "sub_", "mul", "mul_", "div",
                            "div_", "eq",   "ne",  "lt",   "le",  "gt",   "ge"};
  return input == 1 && kNames.contains(name_of(node));
}

bool takes_host_tensor(const Node* node, std::size_t input) {
  const std::string_view argument = declared_name(node, input);
  return node->kind().is_aten() && (argument == "batch_sizes" || argument == "tensor_indices_or_sections" ||
                                    (argument == "lengths" && name_of(node) == "_pack_padded_sequence") ||
                                    (argument == "shape" && name_of(node) == "_reshape_from_tensor"));
}

bool makes_host_tensor(const Node* node, std::size_t output) {
  const std::string_view name = name_of(node);
  if (name == "_pack_padded_sequence" || name == "_pad_packed_sequence" || name == "_pack_sequence") {
    return output == 1;
  }
  return name == "_shape_as_tensor" || name == "_to_cpu" || name.starts_with("_nested_tensor_s");
}

bool runs_on_host_only(const Node* node) {
  const std::string_view name = name_of(node);
  return has_part(name, "quantized") || name.starts_with("quantize_per") || name.starts_with("to_sparse") ||
         name.starts_with("sparse_") || name == "to_mkldnn" ||
         std::ranges::any_of(node->inputs(), [](const auto* input) { return is_native_class(input->type()); });
}

bool returns_plain_tensors(const Node* node) {
  const std::string_view name = name_of(node);
  if (name.starts_with("quantized::")) {
    return has_part(name, "dynamic") || has_part(name, "embedding");
  }
  static const Names kNames{"dequantize", "int_repr",   "to_dense",       "mm",           "addmm",
                            "matmul",     "_sparse_mm", "quantized_lstm", "quantized_gru"};
  return kNames.contains(name) || !(node->kind().is_aten() || node->kind().is_prim()) ||
         node->kind() == c10::prim::CallMethod;
}

bool is_fused(std::string_view op) {
  return op.starts_with("cleave::fused");
}

bool returns_on_its_device(const Node* node) {
  const std::string_view name = name_of(node);
  return (node->kind().is_aten() || is_fused(name)) && !has_part(name, "_pack") && name != "pin_memory" &&
         !makes_host_tensor(node, 0) && !takes_gradient(node);
}

}  // namespace cleave
