#include "graph/operator_support.h"

#include <fnmatch.h>

#include <algorithm>

namespace cleave {
namespace {

template <class Test>
bool any_tensor(const NodeInfo& node, const Test& test) {
  return std::ranges::any_of(node.inputs, test) || std::ranges::any_of(node.outputs, test);
}

}  // namespace

bool op_matches(const std::string& pattern, const std::string& op, const std::string& overload) {
  const std::string full = pattern.find("::") == std::string::npos && pattern != "*" ? "aten::" + pattern : pattern;
  const bool names_overload = full.find('.') != std::string::npos;
  return ::fnmatch(full.c_str(), (names_overload ? op + "." + overload : op).c_str(), 0) == 0;
}

bool op_matches_any(const std::vector<std::string>& patterns, const std::string& op, const std::string& overload) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return op_matches(pattern, op, overload); });
}

std::string_view objection(const Device& device, const NodeInfo& node) {
  if (device.supported_ops && !op_matches_any(*device.supported_ops, node.op, node.overload)) {
    return "supported_ops";
  }
  if (op_matches_any(device.unsupported_ops, node.op, node.overload)) {
    return "unsupported_ops";
  }
  if (device.dtypes &&
      any_tensor(node, [&](const TensorInfo& each) { return std::ranges::count(*device.dtypes, each.dtype) == 0; })) {
    return "dtypes";
  }
  if (device.max_dims &&
      any_tensor(node, [&](const TensorInfo& each) { return std::ssize(each.sizes) > device.max_dims; })) {
    return "max_dims";
  }
  if (device.max_tensor_bytes &&
      any_tensor(node, [&](const TensorInfo& each) { return each.bytes > device.max_tensor_bytes; })) {
    return "max_tensor_bytes";
  }
  return device.supports && !device.supports(node) ? "supports" : "";
}

Predicate all_of(std::vector<Predicate> predicates) {
  return [predicates = std::move(predicates)](const NodeInfo& node) {
    return std::ranges::all_of(predicates, [&](const Predicate& each) { return each(node); });
  };
}

Predicate any_of(std::vector<Predicate> predicates) {
  return [predicates = std::move(predicates)](const NodeInfo& node) {
    return std::ranges::any_of(predicates, [&](const Predicate& each) { return each(node); });
  };
}

Predicate negate(Predicate predicate) {
  return [predicate = std::move(predicate)](const NodeInfo& node) { return !predicate(node); };
}

Predicate op_is(std::string pattern) {
  return [pattern = std::move(pattern)](const NodeInfo& node) { return op_matches(pattern, node.op, node.overload); };
}

}  // namespace cleave
