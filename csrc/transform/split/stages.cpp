#include "transform/split/stages.h"

#include <torch/csrc/jit/frontend/schema_matching.h>

#include <ranges>

#include "ir/builder.h"
#include "ir/outline.h"
#include "ir/passes.h"

namespace cleave {
namespace {

bool belongs_to(const MethodAnalysis& method, TaskId task) {
  return method.entry < task && task < method.exit;
}

void outline(const std::string& name, const std::vector<jit::Node*>& nodes, jit::CompilationUnit& unit) {
  const std::vector<jit::Value*> results = results_of(nodes);
  const auto [function, arguments] = copy_out(nodes, results);
  jit::Value* packed = emit_pack(*function, function->outputs().vec());
  function->block()->removeAllOutputs();
  function->registerOutput(packed);

  jit::Graph& graph = *nodes.front()->owningGraph();
  const jit::WithInsertPoint guard(nodes.front());
  jit::Function* callee =
      define_function(unit, c10::QualifiedName("__torch__.cleave", name), function, /*may_mangle=*/true);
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
