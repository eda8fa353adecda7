#include "transform/stages.h"

#include <torch/csrc/jit/frontend/schema_matching.h>

#include <algorithm>
#include <ranges>

#include "transform/moves.h"

namespace cleave {
namespace {

bool belongs_to(const MethodAnalysis& method, TaskId task) {
  return method.entry < task && task < method.exit;
}

/// Adds to `function` a copy of `nodes`, and returns the outer values that its inputs stand for.
std::vector<jit::Value*> copy_into(jit::Graph& function, const std::vector<jit::Node*>& nodes,
                                   std::unordered_map<jit::Value*, jit::Value*>& inner) {
  std::vector<jit::Value*> arguments;
  const std::function<jit::Value*(jit::Value*)> resolve = [&](jit::Value* outer) {
    jit::Value*& own = inner[outer];
    if (own == nullptr && is_literal(outer->node())) {
      own = function.prependNode(function.createClone(outer->node(), resolve))->output();
    } else if (own == nullptr) {
      // Argument names stand in the saved source as they are, where a name like `torch` or `in` would not load.
      own = function.addInput("input" + std::to_string(arguments.size()))->setType(outer->type());
      arguments.push_back(outer);
    }
    return own;
  };
  for (jit::Node* node : nodes) {
    jit::Node* copy = function.appendNode(function.createClone(node, resolve));
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      inner[node->output(i)] = copy->output(i);
    }
  }
  return arguments;
}

void outline(const std::string& name, const std::vector<jit::Node*>& nodes, jit::CompilationUnit& unit) {
  const auto function = std::make_shared<jit::Graph>();
  std::unordered_map<jit::Value*, jit::Value*> inner;
  const std::vector<jit::Value*> arguments = copy_into(*function, nodes, inner);

  const std::unordered_set<const jit::Node*> members(nodes.begin(), nodes.end());
  const auto is_outside = [&](const jit::Use& use) {
    const jit::Node* user = use.user;
    while (user != nullptr && !members.contains(user)) {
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
  function->registerOutput(emit_pack(*function, c10::fmap(results, [&](jit::Value* each) { return inner.at(each); })));

  jit::Graph& graph = *nodes.front()->owningGraph();
  const jit::WithInsertPoint guard(nodes.front());
  jit::Function* callee =
      unit.create_function(c10::QualifiedName("__torch__.cleave", name), function, /*shouldMangle=*/true);
  jit::Value* call = graph.insertFunctionCall(callee, {arguments, {function->outputs()[0]->type()}, {}, {}});
  const std::vector<jit::Value*> received = emit_unpack(call, results.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i]->replaceAllUsesWith(received[i]);
  }
  for (jit::Node* node : std::views::reverse(nodes)) {
    node->destroy();
  }
}

}  // namespace

void reorder(const Analysis& analysis, const MethodAnalysis& method, const std::vector<TaskId>& order) {
  for (const TaskId task : order) {
    if (belongs_to(method, task)) {
      move_to_end(analysis.nodes[task]);
    }
  }
}

void outline_stages(const Analysis& analysis, const MethodAnalysis& method, const std::vector<Stage>& stages,
                    const jit::Node* prologue_end, jit::CompilationUnit& unit) {
  std::vector<std::pair<const Stage*, std::vector<jit::Node*>>> spans;
  for (const Stage& stage : stages) {
    if (!belongs_to(method, stage.tasks.front())) {
      continue;
    }
    jit::Node* first = analysis.nodes[stage.tasks.front()];
    while (first != first->owningBlock()->nodes().front() && first->prev() != prologue_end &&
           !analysis.task_of.contains(first->prev())) {
      first = first->prev();
    }
    std::vector<jit::Node*> nodes;
    for (jit::Node* node = first; node != analysis.nodes[stage.tasks.back()]->next(); node = node->next()) {
      nodes.push_back(node);
    }
    spans.emplace_back(&stage, std::move(nodes));
  }
  for (const auto& [stage, nodes] : spans) {
    outline(stage->name, nodes, unit);
  }
}

}  // namespace cleave
