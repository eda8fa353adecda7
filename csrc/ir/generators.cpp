#include <ATen/core/Generator.h>

#include <algorithm>
#include <unordered_map>

#include "ir/passes.h"

namespace cleave {
namespace {

bool is_seeded(const jit::Node* constant) {
  return std::ranges::any_of(constant->output()->uses(),
                             [](const jit::Use& use) { return use.user->kind() == aten::manual_seed; });
}

at::Generator generator_of(const jit::Node* constant) {
  return jit::toIValue(constant->output()).value_or(c10::IValue()).toGenerator();
}

}  // namespace

void unfold_generators(jit::Graph& graph) {
  std::unordered_map<const c10::GeneratorImpl*, std::vector<jit::Node*>> constants_of;
  std::vector<const c10::GeneratorImpl*> order;
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == prim::Constant && node->output()->type()->kind() == c10::TypeKind::GeneratorType) {
      order.push_back(generator_of(node).unsafeGetGeneratorImpl());
      constants_of[order.back()].push_back(node);
    }
  }
  for (const c10::GeneratorImpl* generator : order) {
    const std::vector<jit::Node*> constants = std::exchange(constants_of[generator], {});
    if (std::ranges::none_of(constants, is_seeded)) {
      continue;
    }
    const jit::WithInsertPoint top(graph.param_node()->next());
    const auto seed = static_cast<std::int64_t>(generator->current_seed());
    jit::Value* made = graph.insert(c10::Symbol::aten("Generator"), {},
                                    {{"device", c10::IValue(generator->device())}, {"seed", c10::IValue(seed)}});
    for (jit::Node* constant : constants) {
      constant->output()->replaceAllUsesWith(made);
      constant->destroy();
    }
  }
}

}  // namespace cleave
