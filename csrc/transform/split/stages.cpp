#include "transform/split/stages.h"

#include <torch/csrc/jit/frontend/schema_matching.h>

#include <ranges>

#include "ir/builder.h"
#include "ir/outline.h"
#include "ir/passes.h"
#include "transform/split/executor.h"

namespace cleave {
namespace {

bool belongs_to(const MethodAnalysis& method, TaskId task) {
  return method.entry < task && task < method.exit;
}

/// Replaces consecutive nodes with a call of a function that gets this qualified name. Returns the function's graph.
std::shared_ptr<jit::Graph> outline(const std::string& name, const std::vector<jit::Node*>& nodes,
                                    jit::CompilationUnit& unit) {
  const std::vector<jit::Value*> results = results_of(nodes);
  const auto [function, arguments] = copy_out(nodes, results);
  jit::Value* packed = emit_pack(*function, function->outputs().vec());
  function->block()->removeAllOutputs();
  function->registerOutput(packed);

  jit::Graph& graph = *nodes.front()->owningGraph();
  const jit::WithInsertPoint guard(nodes.front());
  jit::Function* callee = define_function(unit, c10::QualifiedName(name), function, /*may_mangle=*/true);
  jit::Value* call = graph.insertFunctionCall(callee, {arguments, {function->outputs()[0]->type()}, {}, {}});
  const std::vector<jit::Value*> received = emit_unpack(call, results.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i]->replaceAllUsesWith(received[i]);
  }
  for (jit::Node* node : std::views::reverse(nodes)) {
    node->destroy();
  }
  return function;
}

/// The branches and loops in a node, itself included.
std::size_t regions_in(jit::Node* node) {
  std::size_t count = node->blocks().empty() ? 0 : 1;
  for (jit::Block* block : node->blocks()) {
    for_each_node(block, [&](const jit::Node* inner) { count += inner->blocks().empty() ? 0 : 1; });
  }
  return count;
}

/// Moves the code of a stage with many branches into small functions, which are saved in a file each.
///
/// For each variable that only one side of a branch sets, LibTorch's loader keeps a copy of the whole file's text. So
/// the memory that loading takes is quadratic in the size of a file. The executor inlines the calls again.
void cut_into_parts(jit::Block* block, const std::string& stage, std::size_t& parts, jit::CompilationUnit& unit) {
  constexpr std::size_t kRegionsInAPart = 48;
  std::vector<jit::Node*> part;
  std::size_t regions = 0;
  for (jit::Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
    const std::size_t own = regions_in(node);
    if (own > kRegionsInAPart) {
      for (jit::Block* inner : node->blocks()) {
        cut_into_parts(inner, stage, parts, unit);
      }
    }
    if (!is_literal(node)) {  // Literals stay where they are, and each function gets copies of its own.
      part.push_back(node);
    }
    regions += own;
    if (regions >= kRegionsInAPart) {
      outline(fmt::format("__torch__.cleave.parts.{}_{}._part", stage, parts++), std::exchange(part, {}), unit);
      regions = 0;
    }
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
                    const jit::Node* prologue_end, const Trailers& trailers, jit::CompilationUnit& unit) {
  keep_loops_rolled(method);
  std::unordered_set<const jit::Node*> ends{prologue_end};
  for (const auto& [maker, last] : trailers) {
    ends.insert(last);
  }
  std::vector<std::pair<const Stage*, std::vector<jit::Node*>>> spans;
  for (const Stage& stage : stages) {
    if (!belongs_to(method, stage.tasks.front())) {
      continue;
    }
    jit::Node* first = analysis.nodes[stage.tasks.front()];
    while (first != first->owningBlock()->nodes().front() && !ends.contains(first->prev()) &&
           !analysis.task_of.contains(first->prev())) {
      first = first->prev();
    }
    jit::Node* last = analysis.nodes[stage.tasks.back()];
    last = trailers.contains(last) ? trailers.at(last) : last;
    std::vector<jit::Node*> nodes;
    for (jit::Node* node = first; node != last->next(); node = node->next()) {
      nodes.push_back(node);
    }
    spans.emplace_back(&stage, std::move(nodes));
  }
  const bool may_be_joined = has_products_to_join(*method.program.graph);
  for (const auto& [stage, nodes] : spans) {
    const std::shared_ptr<jit::Graph> code = outline("__torch__.cleave." + stage->name, nodes, unit);
    if (may_be_joined) {
      keep_products_apart(*code);
    }
    std::size_t parts = 0;
    cut_into_parts(code->block(), stage->name, parts, unit);
  }
}

}  // namespace cleave
