#include "ir/passes.h"

namespace cleave {

void bypass_tuples(jit::Graph& graph) {
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == prim::TupleUnpack && node->input()->node()->kind() == prim::TupleConstruct) {
      jit::Node* tuple = node->input()->node();
      for (std::size_t i = 0; i < node->outputs().size(); ++i) {
        node->output(i)->replaceAllUsesWith(tuple->input(i));
      }
      node->destroy();
      if (!tuple->hasUses()) {
        tuple->destroy();
      }
    }
  }
}

}  // namespace cleave
