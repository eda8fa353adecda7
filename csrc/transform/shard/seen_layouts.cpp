#include "shard/seen_layouts.h"

#include <algorithm>
#include <array>

#include "ir/values.h"

namespace cleave::shard {
namespace {

/// Operators whose results are contiguous, whatever their operands are.
constexpr std::array kContiguous{aten::linear,  aten::mm,          aten::addmm,      aten::bmm,
                                 aten::softmax, aten::log_softmax, aten::layer_norm, aten::embedding};
constexpr std::array kReadsStrides{aten::as_strided, aten::as_strided_, aten::stride};

/// Adds the values that a value may have its layout from.
void add_sources(const jit::Value* value, std::vector<const jit::Value*>& sources) {
  const auto add_inputs = [&](const jit::Node* node) {
    sources.insert(sources.end(), node->inputs().begin(), node->inputs().end());
  };
  const jit::Node* node = value->node();
  if (node->kind() == prim::Param && node->owningBlock()->owningNode() != nullptr) {
    node = node->owningBlock()->owningNode();
  }
  add_inputs(node);
  for (const jit::Block* block : node->blocks()) {
    add_inputs(block->return_node());
  }
  if (!is_one_tensor(value->type())) {  // Whatever is put into a container or a module can come out of it.
    for (const jit::Use& use : value->uses()) {
      add_inputs(use.user);
    }
  }
}

}  // namespace

std::unordered_set<const jit::Value*> seen_layouts(const Effects& effects) {
  std::vector<const jit::Value*> pending;
  for (const auto& [node, effect] : effects.of) {
    if (effect.draws || std::ranges::count(kReadsStrides, node->kind()) > 0) {
      pending.insert(pending.end(), node->inputs().begin(), node->inputs().end());
    }
  }
  std::unordered_set<const jit::Value*> seen;
  while (!pending.empty()) {
    const jit::Value* const value = pending.back();
    pending.pop_back();
    const bool has_layout = holds_tensors(value->type()) || is_module(value->type());
    if (has_layout && std::ranges::count(kContiguous, value->node()->kind()) == 0 && seen.insert(value).second) {
      add_sources(value, pending);
    }
  }
  return seen;
}

}  // namespace cleave::shard
