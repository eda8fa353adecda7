#include "shard/editor.h"

#include <fmt/ranges.h>

#include <ranges>

#include "support/fail.h"
#include "support/text.h"

namespace cleave::shard {

std::optional<c10::IValue> fixed_contents(const Program& program, const jit::Value* value) {
  const auto attribute = program.attributes.find(value);
  return attribute == program.attributes.end() ? jit::toIValue(value) : std::optional(attribute->second.value);
}

std::vector<jit::Use> real_uses(const jit::Value* value) {
  std::vector<jit::Use> uses;
  for (const jit::Use& use : value->uses()) {
    if (is_argument_list(use.user)) {
      uses.insert(uses.end(), use.user->output()->uses().begin(), use.user->output()->uses().end());
    } else {
      uses.push_back(use);
    }
  }
  return uses;
}

Editor::Editor(Analysis& analysis) : analysis(analysis) {
  for (const auto& [node, task] : analysis.task_of) {
    names_[node] = analysis.graph.tasks[task].name;
    nodes_[analysis.graph.tasks[task].name] = analysis.nodes[task];
    origins_[node] = task;
  }
}

jit::Node* Editor::node_named(const std::string& name) const {
  const auto found = nodes_.find(name);
  if (found == nodes_.end() || !origins_.contains(found->second)) {
    const auto known = std::views::keys(nodes_);
    fail("the plan's cuts have '{}', which is no node of the model\n  the nearest are: {}", name,
         fmt::join(nearest(name, {known.begin(), known.end()}), ", "));
  }
  return found->second;
}

MethodAnalysis& Editor::method_of(const jit::Node* node) const {
  return *std::ranges::find(analysis.methods, node->owningGraph(),
                            [](const MethodAnalysis& method) { return method.program.graph.get(); });
}

jit::WithCurrentScope Editor::emit_for(jit::Node* origin) {
  // A scope of its own, with the same module's path, tells whom a node was made for.
  const jit::ScopePtr scope = origin->owningGraph()->current_scope()->push(c10::Symbol::scope(module_path(origin)));
  scopes_[scope.get()] = {scope, origins_.at(origin)};
  return {*origin->owningGraph(), scope};
}

std::string Editor::next_name(const std::string& stem) {
  std::string name;
  do {
    name = fmt::format("{}{}", stem, ++counts_[stem]);
  } while (nodes_.contains(name));
  return name;
}

void Editor::name_piece(const jit::Node* piece, const jit::Node* origin) {
  origins_[piece] = origins_.at(origin);
  names_[piece] = next_name(analysis.graph.tasks[origins_.at(origin)].name + "@");
}

void Editor::pass_name_on(const jit::Node* piece, const jit::Node* origin) {
  origins_[piece] = origins_.at(origin);
  names_[piece] = analysis.graph.tasks[origins_.at(origin)].name;
}

void Editor::name_whole(const jit::Node* origin, const jit::Node* piece) {
  names_.at(origin) += "@whole";
  method_of(origin).program.twins[names_.at(origin)] = names_.at(piece);
}

void Editor::destroy(jit::Node* node) {
  const auto forget = [&](const jit::Node* each) {
    names_.erase(each);
    origins_.erase(each);
  };
  forget(node);
  for (jit::Block* block : node->blocks()) {
    for_each_node(block, forget);
  }
  for (const jit::Value* output : node->outputs()) {
    method_of(node).program.attributes.erase(output);
  }
  node->destroy();
}

void Editor::tidy(Program& program) {
  jit::Graph& graph = *program.graph;
  const std::vector<jit::Node*> nodes = all_nodes(graph);
  std::map<std::int64_t, jit::Value*> integers;
  for (jit::Node* node : std::views::reverse(nodes)) {
    const c10::FunctionSchema* schema = node->maybeSchema();
    const bool matters = names_.contains(node) || !node->blocks().empty() || node->hasSideEffects() ||
                         (schema != nullptr && schema->is_mutable());
    if (!matters && !node->hasUses()) {
      program.on_caller.erase(node);
      destroy(node);
    } else if (node->kind() == prim::Constant) {  // A program has its constants at the top.
      node->moveAfter(graph.param_node());
      const std::optional<c10::IValue> constant = jit::toIValue(node->output());
      if (constant && constant->isInt() && !integers.try_emplace(constant->toInt(), node->output()).second) {
        node->output()->replaceAllUsesWith(integers.at(constant->toInt()));
        node->destroy();
      }
    }
  }
  localise_argument_lists(graph);
}

Origins Editor::finish() && {
  std::vector<std::pair<TaskId, TaskId>> boundaries;
  for (MethodAnalysis& method : analysis.methods) {
    Program& program = method.program;
    boundaries.emplace_back(method.entry, method.exit);
    tidy(program);
    for (jit::Node* node : all_nodes(*program.graph)) {
      if (is_task(program, node) && !names_.contains(node)) {
        const std::string path = module_path(node);
        names_[node] = next_name(fmt::format("{}{}{}{}+", name_prefix(program.method), path, path.empty() ? "" : "/",
                                             node->kind().toQualString()));
        if (const auto scope = scopes_.find(node->scope().get()); scope != scopes_.end()) {
          origins_[node] = scope->second.second;
        }
      }
    }
  }
  for (MethodAnalysis& method : analysis.methods) {
    method.program.names = names_;
  }
  analysis = analyze_again(std::move(analysis));

  Origins origins(analysis.graph.tasks.size());
  for (const auto& [node, task] : analysis.task_of) {
    if (const auto origin = origins_.find(node); origin != origins_.end()) {
      origins[task] = {origin->second};
    }
  }
  for (std::size_t at = 0; at < boundaries.size(); ++at) {
    origins[analysis.methods[at].entry] = {boundaries[at].first};
    origins[analysis.methods[at].exit] = {boundaries[at].second};
  }
  return origins;
}

}  // namespace cleave::shard
