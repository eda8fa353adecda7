#include <algorithm>

#include "ir/passes.h"

namespace cleave {
namespace {

// Appends "_" to a name that ends in a digit. LibTorch's printer makes names unique by appending a number. When `input`
// plus 12 collides with a value called `input12`, its search starts over, which makes saving quadratic.
void end_without_digit(jit::Value* value) {
  if (value->hasDebugName()) {
    const std::string name = value->debugNameBase();
    if (name.find_last_of("0123456789") == name.size() - 1) {
      value->setDebugName(name + "_");
    }
  }
}

}  // namespace

jit::Function* define_function(jit::CompilationUnit& unit, const c10::QualifiedName& name,
                               const std::shared_ptr<jit::Graph>& graph, bool may_mangle) {
  for_each_node(graph->block(), [](jit::Node* node) {
    std::ranges::for_each(node->outputs(), end_without_digit);
    for (jit::Block* block : node->blocks()) {
      std::ranges::for_each(block->inputs(), end_without_digit);
    }
  });
  return unit.create_function(name, graph, may_mangle);
}

}  // namespace cleave
