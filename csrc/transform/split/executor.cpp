#include "transform/split/executor.h"
#include "ir/values.h"

#include <algorithm>
#include <limits>

namespace cleave {
namespace {

/// The executor first turns `addmm` into `mm` and `add`.
bool is_product(const jit::Node* node) {
  return node->kind() == aten::mm || node->kind() == aten::addmm;
}

bool is_for_loop(jit::Node* node) {
  const auto is_true = [](jit::Value* condition) { return jit::constant_as<bool>(condition).value_or(false); };
  return node->kind() == prim::Loop && is_true(node->input(1)) && is_true(node->blocks()[0]->outputs()[0]);
}

void make_while_loop(jit::Node* loop) {
  jit::Graph& graph = *loop->owningGraph();
  jit::Block* body = loop->blocks()[0];
  jit::Value* trips = loop->input(0);
  const jit::WithInsertPoint before(loop);
  jit::Value* zero = graph.insertConstant(0);
  loop->replaceInput(0, graph.insertConstant(std::numeric_limits<std::int64_t>::max()));
  loop->replaceInput(1, graph.insert(aten::lt, {zero, trips}));
  loop->addInput(zero);
  loop->addOutput()->setType(c10::IntType::get());
  jit::Value* trip = body->addInput()->setType(c10::IntType::get());
  body->inputs()[0]->replaceAllUsesWith(trip);

  const jit::WithInsertPoint at_end(body);
  jit::Value* next = graph.insert(aten::add, {trip, 1});
  body->replaceOutput(0, graph.insert(aten::lt, {next, trips}));
  body->registerOutput(next);
}

bool holds_a_container(const c10::TypePtr& type) {
  const bool only_wraps = type->kind() == c10::TypeKind::TupleType || type->kind() == c10::TypeKind::OptionalType;
  return only_wraps ? std::ranges::any_of(type->containedTypes(), holds_a_container)
                    : holds_mutables(type) && !is_tensor(type);
}

/// Whether a node makes a tensor from no other, and not on the device of one.
bool makes_a_tensor_from_nothing(const jit::Node* node) {
  const auto has_tensors = [](const jit::Value* value) { return holds_tensors(value->type()); };
  return node->kind().is_aten() && std::ranges::any_of(node->outputs(), has_tensors) &&
         std::ranges::all_of(node->inputs(), [&](const jit::Value* input) {
           return is_literal(input->node()) || !(has_tensors(input) || input->node()->kind() == prim::device);
         });
}

}  // namespace

bool may_fold_into_results(jit::Graph& graph) {
  return std::ranges::any_of(graph.outputs(), holds_a_container, &jit::Value::type) ||
         std::ranges::any_of(all_nodes(graph), makes_a_tensor_from_nothing);
}

std::shared_ptr<jit::GraphExecutor> executor_for_piece(const std::shared_ptr<jit::Graph>& graph,
                                                       const std::string& name) {
  return may_fold_into_results(*graph) ? std::make_shared<jit::GraphExecutor>(graph, name, jit::SIMPLE)
                                       : std::make_shared<jit::GraphExecutor>(graph, name);
}

void keep_loops_rolled(const MethodAnalysis& method) {
  std::unordered_set<const jit::Node*> computing;
  for (const jit::Node* node : method.effects.order) {
    const jit::Node* outer = method.effects.of.at(node).kind == TaskKind::kCompute ? enclosing(node) : nullptr;
    while (outer != nullptr && computing.insert(outer).second) {
      outer = enclosing(outer);
    }
  }
  for (jit::Node* node : method.effects.order) {
    if (computing.contains(node) && is_for_loop(node)) {
      make_while_loop(node);
    }
  }
}

bool has_products_to_join(jit::Graph& graph) {
  constexpr std::size_t kFewestJoined = 4;
  std::size_t products = 0;
  for_each_node(graph.block(), [&](const jit::Node* node) { products += is_product(node) ? 1 : 0; });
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
