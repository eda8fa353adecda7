#include "ir/node_kinds.h"

#include <algorithm>
#include <unordered_set>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Node;
using Names = std::unordered_set<std::string_view>;

bool declares_tensors(const c10::TypePtr& type) {
  const c10::TypeKind kind = type->kind();
  return is_tensor(type) || ((kind == c10::TypeKind::ListType || kind == c10::TypeKind::OptionalType) &&
                             declares_tensors(type->containedType(0)));
}

}  // namespace

std::string_view short_name(const Node* node) {
  return node->kind().is_aten() || node->kind().is_prim() ? node->kind().toUnqualString() : node->kind().toQualString();
}

bool asks_for_layout(const Node* node) {
  static const Names kNames{"stride", "storage_offset", "is_contiguous", "is_set_to"};
  return kNames.contains(short_name(node));
}

bool computes_on_tensors(const Node* node) {
  // clang-format off
  static const Names kQueries{
      "size", "dim", "numel", "len", "shape", "dtype", "layout", "requires_grad", "element_size", "itemsize",
      "nbytes", "is_floating_point", "is_complex", "is_signed", "is_sparse", "is_sparse_csr", "is_quantized",
      "is_nested", "is_mkldnn", "is_leaf", "is_same_size", "result_type", "NumToTensor", "_size_if_not_equal",
      "sym_size", "sym_numel", "_shape_as_tensor"};
  // clang-format on
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || kQueries.contains(short_name(node)) || asks_for_device(node) || asks_for_layout(node) ||
      short_name(node).starts_with("__is") || node->kind() == c10::prim::grad) {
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
  return node->inputs().size() == 1 && is_tensor(node->input()->type()) && kNames.contains(short_name(node));
}

bool takes_gradient(const Node* node) {
  return node->kind().is_aten() && (short_name(node) == "grad" || short_name(node) == "backward");
}

bool always_makes_a_view(const Node* node) {
  static const Names kNames{"transpose", "t",      "view",  "permute", "select", "slice",  "unsqueeze",
                            "squeeze",   "expand", "split", "chunk",   "unbind", "narrow", "detach"};
  return kNames.contains(short_name(node));
}

bool is_fused(std::string_view op) {
  return op.starts_with("cleave::fused");
}

}  // namespace cleave
