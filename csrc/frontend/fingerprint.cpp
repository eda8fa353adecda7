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

/// Whether a float, or a number that a trace keeps in a tensor, may become a size here. A threshold or a factor cannot.
bool may_make_a_size(const jit::Node* node, const Effect& effect) {
  const std::string_view name = node->kind().toQualString();
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  return effect.kind != TaskKind::kCompute || has("upsample") || has("interpolate") || has("range") ||
         !(node->kind().is_aten() || name == "torchvision::nms");
}

void add_setting(const c10::IValue& value, bool is_host_scalar, Hash& hash) {
  if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item : items_of(value)) {
      add_setting(item, is_host_scalar, hash);
    }
  } else if (value.isDouble()) {
    hash.add(fmt::to_string(value.toDouble()));
  } else if (value.isScalar()) {
    hash.add(describe(value));
  } else if (is_host_scalar) {
    add_setting(value.toTensor().item(), /*is_host_scalar=*/false, hash);
  } else if (value.isTensor() && is_plain(value.toTensor())) {
    hash.add(describe(value) + (value.toTensor().is_contiguous() ? "" : " strided"));
  }
}

}  // namespace

std::string hash_of_constants(const Analysis& analysis) {
  Hash hash;
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const Effect& effect = method.effects.of.at(node);
      for (const Operand& operand : effect.operands) {
        const auto attribute = method.program.attributes.find(operand.value());
        const c10::IValue value = attribute == method.program.attributes.end()
                                      ? jit::toIValue(operand.value()).value_or(c10::IValue())
                                      : attribute->second.value;
        const bool is_mode =
            attribute != method.program.attributes.end() && attribute->second.path.ends_with("training");
        const bool is_scalar = value.isDouble() || method.effects.host_scalars.contains(operand.value());
        if (is_mode || (is_scalar && !may_make_a_size(node, effect))) {
          continue;
        }
        add_setting(value, value.isTensor() && method.effects.host_scalars.contains(operand.value()), hash);
        if (value.isString() && effect.kind == TaskKind::kCompute) {  // Other texts are mostly messages.
          hash.add(value.toStringRef());
        }
      }
    }
  }
  return hash.text();
}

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
