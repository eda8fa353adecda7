#include "frontend/sizing/liveness.h"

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
  return liveness;
}

}  // namespace cleave
