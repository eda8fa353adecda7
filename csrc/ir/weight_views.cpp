#include <algorithm>

#include "ir/node_kinds.h"
#include "ir/passes.h"
#include "ir/values.h"

namespace cleave {
namespace {

/// Whether a view's users only read it. Once hoisted, it serves all iterations, so none may reshape it in place.
bool is_only_computed_on(const jit::Value* view) {
  return is_tensor(view->type()) && std::ranges::all_of(view->uses(), [](const jit::Use& use) {
           return computes_on_tensors(use.user) && !use.user->schema().is_mutable() && !use.user->hasSideEffects();
         });
}

}  // namespace

void hoist_weight_views(jit::Graph& graph, const Attributes& attributes) {
  std::unordered_map<const jit::Value*, c10::IValue> hoisted;
  const auto known = [&](const jit::Value* value) -> std::optional<c10::IValue> {
    if (const auto view = hoisted.find(value); view != hoisted.end()) {
      return view->second;
    }
    const auto attribute = attributes.find(value);
    const std::optional<c10::IValue> content =
        attribute == attributes.end() ? jit::toIValue(value) : std::optional(attribute->second.value);
    if (content && content->isTensor()) {
      return is_plain(content->toTensor()) ? std::optional(c10::IValue(to_meta(content->toTensor()))) : std::nullopt;
    }
    return attribute == attributes.end() ? content : std::nullopt;  // Users may change a scalar attribute.
  };

  for (jit::Node* node : all_nodes(graph)) {
    jit::Node* loop = outermost_loop(node);
    if (loop == nullptr || !always_makes_a_view(node) || !computes_on_tensors(node) || node->outputs().size() != 1 ||
        !is_only_computed_on(node->output())) {
      continue;
    }
    jit::Stack stack;
    for (const jit::Value* input : node->inputs()) {
      if (const std::optional<c10::IValue> content = known(input); content && input->node()->isBefore(loop)) {
        stack.push_back(*content);
      }
    }
    if (stack.size() != node->inputs().size()) {
      continue;
    }
    try {
      node->getOperation()(stack);
    } catch (const std::exception&) {
      continue;  // The view raises an error, which must happen only if the loop reaches it.
    }
    hoisted[node->output()] = stack.back();
    node->moveBefore(loop);
  }
}

}  // namespace cleave
