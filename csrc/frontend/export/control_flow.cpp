#include "export/control_flow.h"

#include <algorithm>

#include "export/arithmetic.h"
#include "ir/builder.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave::exported {
namespace {

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void require_same_types(c10::ArrayRef<jit::Value*> first, c10::ArrayRef<jit::Value*> second, std::string_view what) {
  const auto same = [](const jit::Value* a, const jit::Value* b) { return *a->type() == *b->type(); };
  if (!std::ranges::equal(first, second, same)) {
    fail("{} differ in their types", what);
  }
}

/// Inserts a loop with one block, whose inputs are the iteration's number and the carried values.
jit::Node* insert_loop(jit::Value* trips, jit::Value* starts, const Values& carried) {
  jit::Graph& graph = *trips->owningGraph();
  jit::Node* loop = graph.insertNode(graph.create(prim::Loop, joined({trips, starts}, carried), 0));
  jit::Block* block = loop->addBlock();
  block->addInput()->setType(c10::IntType::get());
  for (const jit::Value* value : carried) {
    block->addInput()->setType(value->type());
    loop->addOutput()->setType(value->type());
  }
  return loop;
}

void close_loop(jit::Node* loop, jit::Value* continues, const Values& carried) {
  require_same_types(carried, loop->outputs(), "the values that a loop carries");
  for (jit::Value* value : joined({continues}, carried)) {
    loop->blocks()[0]->registerOutput(value);
  }
}

}  // namespace

Values emit_cond(jit::Value* predicate, const Body& yes, const Body& no, const Values& operands) {
  jit::Graph& graph = *predicate->owningGraph();
  jit::Node* branch = graph.insertNode(graph.create(prim::If, {emit_number_as(predicate, c10::BoolType::get())}, 0));
  for (const Body* body : {&yes, &no}) {
    jit::Block* block = branch->addBlock();
    const jit::WithInsertPoint guard(block);
    for (jit::Value* result : (*body)(operands)) {
      block->registerOutput(result);
    }
  }
  require_same_types(branch->blocks()[0]->outputs(), branch->blocks()[1]->outputs(), "the branches of a cond");
  for (const jit::Value* result : branch->blocks()[0]->outputs()) {
    branch->addOutput()->setType(result->type());
  }
  return branch->outputs().vec();
}

Values emit_while_loop(jit::Graph& graph, const Body& condition, const Body& body, const Values& carried,
                       const Values& shared) {
  const auto continues = [&](const Values& state) {
    return emit_number_as(condition(joined(state, shared)).at(0), c10::BoolType::get());
  };
  const Values start = c10::fmap(carried, emit_copy);  // Even a loop that never runs returns new tensors.
  jit::Node* loop = insert_loop(graph.insertConstant(INT64_MAX), continues(start), start);
  const jit::WithInsertPoint guard(loop->blocks()[0]);
  const Values next = body(joined(loop->blocks()[0]->inputs().slice(1).vec(), shared));
  close_loop(loop, continues(next), next);
  return loop->outputs().vec();
}

Values emit_scan(const Body& body, const Values& carried, const Values& sequences, const Values& shared) {
  jit::Graph& graph = *sequences.at(0)->owningGraph();
  jit::Value* always = graph.insertConstant(true);
  jit::Node* loop = insert_loop(graph.insert(aten::size, {sequences[0], 0}), always, carried);
  jit::Block* block = loop->blocks()[0];
  Values lists;
  {
    const jit::WithInsertPoint guard(block);
    Values inputs = block->inputs().slice(1).vec();
    for (jit::Value* sequence : sequences) {
      inputs.push_back(graph.insert(aten::select, {sequence, 0, block->inputs()[0]}));
    }
    Values results = body(joined(inputs, shared));
    for (std::size_t i = carried.size(); i < results.size(); ++i) {
      lists.push_back(graph.createList(c10::TensorType::get(), {})->insertBefore(loop)->output());
      graph.insert(aten::append, {lists.back(), results[i]});
    }
    results.resize(std::min(results.size(), carried.size()));
    close_loop(loop, always, results);
  }
  return joined(loop->outputs().vec(),
                c10::fmap(lists, [&](jit::Value* list) { return graph.insert(aten::stack, {list}); }));
}

}  // namespace cleave::exported
