#include "ir/outline.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace cleave {

std::vector<jit::Value*> results_of(const std::vector<jit::Node*>& nodes) {
  const ska::flat_hash_set<const jit::Node*> members(nodes.begin(), nodes.end(), 2 * nodes.size());
  const auto is_outside = [&](const jit::Use& use) {
    const jit::Node* user = use.user;
    while (user != nullptr && members.count(user) == 0) {
      user = user->owningBlock()->owningNode();
    }
    return user == nullptr;
  };
  std::vector<jit::Value*> results;
  for (jit::Node* node : nodes) {
    for (jit::Value* output : node->outputs()) {
      if (std::ranges::any_of(output->uses(), is_outside)) {
        results.push_back(output);
      }
    }
  }
  return results;
}

Outline copy_out(const std::vector<jit::Node*>& nodes, const std::vector<jit::Value*>& results) {
  Outline outline{std::make_shared<jit::Graph>(), {}};
  jit::Graph& graph = *outline.graph;
  ska::flat_hash_map<jit::Value*, jit::Value*> inner(2 * nodes.size());
  const std::function<jit::Value*(jit::Value*)> resolve = [&](jit::Value* outer) {
    jit::Value*& own = inner[outer];
    if (own == nullptr && is_literal(outer->node())) {
      own = graph.prependNode(graph.createClone(outer->node(), resolve))->output();
    } else if (own == nullptr) {
      // Argument names stand in the saved source as they are, where a name like `torch` or `in` would not load, and
      // one that ends in a digit would be slow to save.
      own = graph.addInput("input" + std::to_string(outline.arguments.size()) + "_")->setType(outer->type());
      outline.arguments.push_back(outer);
    }
    return own;
  };
  for (jit::Node* node : nodes) {
    jit::Node* copy = graph.appendNode(graph.createClone(node, resolve));
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      inner[node->output(i)] = copy->output(i);
    }
  }
  for (jit::Value* result : results) {
    graph.registerOutput(resolve(result));
  }
  return outline;
}

}  // namespace cleave
