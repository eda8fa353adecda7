#include "frontend/analysis.h"
#include "ir/values.h"
#include "support/hash.h"

namespace cleave {
namespace {

/// Adds the integers and the tensor shapes in a literal or an attribute, however its lists were spelled.
void add_literal(const c10::IValue& value, bool constant, Hash& hash) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      add_literal(item, constant, hash);
    }
  } else if (value.isTensor() ? value.toTensor().defined() : constant && value.isInt()) {
    hash.add(describe(value));
  }
}

}  // namespace

std::string fingerprint(const Analysis& analysis) {
  Hash hash;
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const Effect& effect = method.effects.of.at(node);
      hash.add(analysis.graph.tasks[analysis.task_of.at(node)].name);
      if (effect.kind != TaskKind::kCompute) {
        continue;
      }
      for (const Operand& operand : effect.operands) {
        const auto attribute = method.program.attributes.find(operand.value());
        if (attribute != method.program.attributes.end()) {
          add_literal(attribute->second.value, /*constant=*/false, hash);
        } else if (const std::optional<c10::IValue> literal = jit::toIValue(operand.value())) {
          add_literal(*literal, /*constant=*/true, hash);
        }
      }
    }
  }
  return hash.text();
}

}  // namespace cleave
