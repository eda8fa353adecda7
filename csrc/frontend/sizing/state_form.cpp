#include "frontend/sizing/state_form.h"

#include <algorithm>

#include "support/hash.h"

namespace cleave {
namespace {

class StateHasher {
 public:
  void add(const c10::IValue& value) {
    if (value.isList() || value.isTuple()) {
      add_all(items_of(value));
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) {
        add(entry.value());
      }
    } else if (value.isObject()) {
      if (seen_.insert(value.internalToPointer()).second) {
        add_all(value.toObjectRef().slots());
      }
    } else if (value.isScalar()) {
      shapes.add("number");
      numbers.add(describe(value));
    } else {
      shapes.add(value.isTensor() && is_plain(value.toTensor()) ? describe(value) : value.tagKind());
    }
  }

  Hash shapes;
  Hash numbers;

 private:
  void add_all(c10::ArrayRef<c10::IValue> items) {
    shapes.add(std::to_string(items.size()));
    for (const c10::IValue& item : items) {
      add(item);
    }
  }

  std::unordered_set<const void*> seen_;
};

/// Whether the method may do more to its state than overwrite the elements of tensors.
bool may_reshape_state(const MethodAnalysis& method) {
  return std::ranges::any_of(method.effects.order, [&](const jit::Node* node) {
    const std::vector<Operand>& operands = method.effects.of.at(node).operands;
    return node->kind() == prim::SetAttr || node->kind() == aten::resize_ ||
           std::ranges::count(operands, Write::kContainer, &Operand::write) > 0;
  });
}

}  // namespace

StateForm form_of_state(const MethodAnalysis& method, Frame& frame) {
  const c10::ArrayRef<jit::Value*> inputs = method.program.graph->inputs();
  StateHasher hasher;
  if (!inputs.empty() && method.program.attributes.contains(inputs[0]) && may_reshape_state(method)) {
    hasher.add(frame[inputs[0]].value);
  }
  return {hasher.shapes.text(), hasher.numbers.text(), std::nullopt};
}

Bytes bytes_made(const TaskGraph& graph, std::size_t first_step) {
  Bytes bytes = 0;
  for (std::size_t at = first_step; at < graph.steps.size(); ++at) {
    bytes += graph.steps[at].workspace;
    for (const ValueId value : graph.steps[at].makes) {
      bytes += graph.values[value].storage;
    }
  }
  return bytes;
}

}  // namespace cleave
