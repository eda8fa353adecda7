#include "frontend/sizing/node_runner.h"

#include <string_view>

namespace cleave {
namespace {

namespace jit = torch::jit;

bool shows_outside(const jit::Node* node) {
  const std::string_view kind = node->kind().toQualString();
  return kind == "prim::Print" || kind == "aten::warn" || kind == "aten::save" || kind == "aten::manual_seed" ||
         kind == "prim::Enter" || kind == "prim::Exit";
}

jit::Code compile(jit::Node* node) {
  const auto graph = std::make_shared<jit::Graph>();
  // No clone: a frozen module's nodes point to functions that are gone, which the interpreter names when a node raises.
  jit::Node* copy = graph->appendNode(graph->create(node->kind(), /*num_outputs=*/0));
  copy->setSourceRange(node->sourceRange())->copyAttributes(*node);
  for (const jit::Value* input : node->inputs()) {
    copy->addInput(graph->addInput()->setType(input->type()));
  }
  for (const jit::Value* output : node->outputs()) {
    graph->registerOutput(copy->addOutput()->setType(output->type()));
  }
  return jit::Code(graph, "sizing");
}

}  // namespace

void NodeRunner::run(jit::Node* node, jit::Stack& stack) {
  if (shows_outside(node)) {
    stack.assign(node->outputs().size(), c10::IValue());
    return;
  }
  const jit::Operator* op = node->maybeOperator();
  if (op != nullptr && !node->kind().is_prim() && node->kind() != c10::aten::wait && !op->schema().is_vararg()) {
    op->getOperation(node)(stack);
    return;
  }
  // Containers, attributes and varargs have no operator to call, so TorchScript's interpreter runs a one-node graph.
  auto found = compiled_.find(node);
  if (found == compiled_.end()) {
    found = compiled_.emplace(node, compile(node)).first;
  }
  jit::InterpreterState(found->second).run(stack);
}

}  // namespace cleave
