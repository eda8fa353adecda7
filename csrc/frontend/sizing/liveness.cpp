#include "frontend/sizing/liveness.h"

#include <algorithm>

#include "ir/values.h"

namespace cleave {
namespace {

void find_last_uses(const Effects& effects, jit::Block* block, Liveness& liveness) {
  std::unordered_set<const jit::Value*> needed(block->outputs().begin(), block->outputs().end());
  for (jit::Node* node : block->nodes().reverse()) {
    if (!effects.of.contains(node)) {
      continue;
    }
    std::vector<jit::Value*> values = free_values(effects, node);
    if (!node->blocks().empty()) {
      liveness.regions[node].free = values;
    }
    values.insert(values.end(), node->outputs().begin(), node->outputs().end());
    for (const jit::Value* value : values) {
      if (value->node()->owningBlock() == block && needed.insert(value).second) {
        liveness.dead_after[node].push_back(value);
      }
    }
    for (jit::Block* inner : node->blocks()) {
      find_last_uses(effects, inner, liveness);
    }
  }
}

/// Whether a value of this type may hold state that changes without a write that the analysis sees.
bool has_hidden_state(const c10::TypePtr& type) {
  const c10::TypeKind kind = type->kind();
  return is_module(type) || is_native_class(type) || kind == c10::TypeKind::AnyType ||
         kind == c10::TypeKind::InterfaceType || kind == c10::TypeKind::GeneratorType ||
         std::ranges::any_of(type->containedTypes(), has_hidden_state);
}

std::unordered_set<const jit::Value*> find_at_risk(const MethodAnalysis& method, const jit::Block* block,
                                                   const std::vector<jit::Value*>& free) {
  // Such a value may hold any of the other containers, and a copy of it would no longer share them.
  if (std::ranges::any_of(free, has_hidden_state, &jit::Value::type)) {
    return {free.begin(), free.end()};
  }
  std::size_t first = SIZE_MAX;
  std::size_t last = 0;
  for (const jit::Node* node : block->nodes()) {
    if (const auto effect = method.effects.of.find(node); effect != method.effects.of.end()) {
      first = std::min(first, effect->second.position);
      last = effect->second.end;
    }
  }
  std::unordered_set<const jit::Value*> at_risk;
  for (const jit::Value* value : free) {
    if (is_one_tensor(value->type()) || method.aliases.is_written_between(value, first, last)) {
      at_risk.insert(value);
    }
  }
  return at_risk;
}

}  // namespace

Liveness find_liveness(const MethodAnalysis& method) {
  Liveness liveness;
  find_last_uses(method.effects, method.program.graph->block(), liveness);
  for (jit::Node* node : method.effects.order) {
    const Effect& effect = method.effects.of.at(node);
    if (effect.kind != TaskKind::kCompute) {
      continue;
    }
    for (jit::Block* block = node->owningBlock(); block->owningNode() != nullptr;
         block = block->owningNode()->owningBlock()) {
      liveness.computing.insert(block);
      for (const Operand& operand : effect.operands) {
        if (operand.access == Access::kCopy) {
          liveness.regions[block->owningNode()].copied.insert(operand.value());
        }
      }
    }
    for (const Operand& operand : effect.operands) {
      jit::Node* point = operand.access == Access::kCopy ? transfer_point(method, operand.value(), node) : node;
      if (point != node) {
        liveness.regions[point].sent_ahead.emplace_back(operand.value(), node);
      }
    }
  }
  for (const jit::Block* block : liveness.computing) {
    if (const jit::Node* owner = block->owningNode(); owner->kind() == prim::If) {
      liveness.at_risk[block] = find_at_risk(method, block, liveness.regions.at(owner).free);
    }
  }
  return liveness;
}

}  // namespace cleave
