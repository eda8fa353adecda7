#include "transform/split/products.h"

#include "ir/program.h"

namespace cleave {
namespace {

constexpr std::size_t kFewestJoined = 4;

/// The executor first turns `addmm` into `mm` and `add`.
bool is_product(const jit::Node* node) {
  return node->kind() == aten::mm || node->kind() == aten::addmm;
}

}  // namespace

bool has_products_to_batch(jit::Graph& graph) {
  std::size_t products = 0;
  for_each_node(graph.block(), [&](const jit::Node* node) {
    if (is_product(node)) {
      products += outermost_loop(node) == nullptr ? 1 : kFewestJoined;
    }
  });
  return products >= kFewestJoined;
}

void keep_products_apart(jit::Graph& graph) {
  for (jit::Node* node : all_nodes(graph)) {
    if (!is_product(node)) {
      continue;
    }
    const jit::WithInsertPoint guard(node);
    // Any condition will do that the executor cannot work out, and that has no side effect.
    jit::Value* condition = graph.insert(aten::gt, {graph.insert(c10::Symbol::aten("numel"), {node->input(0)}), 0});
    jit::Node* branch = graph.insertNode(graph.create(prim::If, {condition}));
    for (int side = 0; side < 2; ++side) {
      jit::Block* block = branch->addBlock();
      block->registerOutput(block->appendNode(graph.createClone(node, std::identity()))->output());
    }
    node->output()->replaceAllUsesWith(branch->output()->setType(node->output()->type()));
    node->destroy();
  }
}

}  // namespace cleave
