#include "frontend/analysis.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "alias/ordering.h"
#include "frontend/kernel_support.h"
#include "ir/names.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

class GraphBuilder {
 public:
  explicit GraphBuilder(Analysis& analysis) : analysis_(analysis) {}

  void add_method(MethodAnalysis& method) {
    prefix_ = name_prefix(method.program.method);
    names_ = name_nodes(method.program);
    method.entry = add_boundary("input");
    std::vector<TaskId> body = add_block(method, method.program.graph->block(), kNone<TaskId>);
    body.insert(body.begin(), method.entry);
    method.exit = body.emplace_back(add_boundary("output"));
    if (const auto often = analysis_.options.frequency.find(method.program.method);
        often != analysis_.options.frequency.end()) {
      for (const TaskId id : IdRange(method.entry, graph().tasks.next_id())) {
        graph().tasks[id].frequency = often->second;
      }
    }
    add_dependences(method, body);
    find_kernels(method, analysis_);
    add_constraints_of_cuts(method);
    graph().top_level.insert(graph().top_level.end(), body.begin(), body.end());
    for (const jit::Node* node : method.effects.order) {
      for (const jit::Node* maker : method.effects.of.at(node).base_makers) {
        graph().result_views.push_back({analysis_.task_of.at(node), analysis_.task_of.at(maker)});
      }
    }
    for (const CopyRules::Source& source : method.copies.sources) {
      add_weights(source, method.effects.takes_gradients);
    }
  }

  /// Turns the groups of CopyRules into keep-together constraints. Groups that share a weight merge, in any methods.
  void add_groups() {
    DisjointSets sets(graph().tasks.size());
    IdVector<TaskId, bool> grouped(graph().tasks.size(), false);
    IdVector<WeightId, TaskId> keeper(graph().weights.size(), kNone<TaskId>);
    for (const MethodAnalysis& method : analysis_.methods) {
      for (const CopyRules::Group& group : method.copies.groups) {
        const TaskId first = analysis_.task_of.at(group.nodes.front());
        graph().tasks[first].on_caller |= group.on_caller || (analysis_.options.weights_stay && !group.sources.empty());
        for (const jit::Node* node : group.nodes) {
          sets.join(index(first), index(analysis_.task_of.at(node)));
          grouped[analysis_.task_of.at(node)] = true;
        }
        for (const std::size_t source : group.sources) {
          for_each_weight(method.copies.sources[source], [&](WeightId weight) {
            keeper[weight] = std::min(keeper[weight], first);
            graph().weights[weight].first_user = keeper[weight];
            graph().weights[weight].needs_original = true;
            sets.join(index(first), index(keeper[weight]));
          });
        }
      }
    }
    std::map<std::size_t, std::vector<TaskId>> groups;
    for (const TaskId id : graph().tasks.ids()) {
      if (grouped[id]) {
        groups[sets.find(index(id))].push_back(id);
      }
    }
    for (auto& [leader, tasks] : groups) {
      const bool on_caller = std::ranges::any_of(tasks, [&](TaskId id) { return graph().tasks[id].on_caller; });
      for (const TaskId id : tasks) {
        Task& task = graph().tasks[id];
        task.on_caller = on_caller;
        if (on_caller && task.restriction.empty()) {
          task.restriction = "it works in place on a storage that has to be there";
        }
      }
      if (tasks.size() > 1) {
        graph().keep_together.push_back({std::move(tasks), "they work in place on one storage, and a transfer copies"});
      }
    }
  }

 private:
  TaskGraph& graph() { return analysis_.graph; }

  TaskId add_task(Task task, jit::Node* node) {
    analysis_.nodes.add(node);
    const TaskId id = graph().tasks.add(std::move(task));
    graph().tasks[id].end = graph().tasks.next_id();
    return id;
  }

  TaskId add_boundary(const char* name) {
    return add_task({.name = prefix_ + name, .kind = TaskKind::kGlue, .on_caller = true}, nullptr);
  }

  std::vector<TaskId> add_block(const MethodAnalysis& method, jit::Block* block, TaskId parent) {
    std::vector<TaskId> tasks;
    for (jit::Node* node : block->nodes()) {
      const auto effect = method.effects.of.find(node);
      if (effect == method.effects.of.end()) {
        continue;
      }
      const bool draws = effect->second.draws && !analysis_.options.move_random_ops;
      const c10::FunctionSchema* schema = node->maybeSchema();
      const TaskId id = add_task(
          {.name = std::move(names_.at(node)),
           .op = node->kind().toQualString(),
           .overload = schema == nullptr || schema->overload_name().empty() ? "default" : schema->overload_name(),
           .module = module_path(node),
           .kind = effect->second.kind,
           .parent = parent,
           .on_caller = draws || effect->second.on_caller,
           .needs_support = effect->second.kind == TaskKind::kCompute && computes_on_tensors(node),
           .restriction = draws                      ? "it draws random numbers"
                          : effect->second.on_caller ? "it stores into an argument, or has only a host kernel"
                                                     : ""},
          node);
      analysis_.task_of[node] = tasks.emplace_back(id);
      for (jit::Block* inner : node->blocks()) {
        std::vector<TaskId> children = add_block(method, inner, id);
        graph().tasks[id].blocks.push_back(std::move(children));
      }
      graph().tasks[id].end = graph().tasks.next_id();
    }
    return tasks;
  }

  void add_constraints_of_cuts(const MethodAnalysis& method) {
    for (const jit::Node* node : method.program.on_caller) {
      Task& task = graph().tasks[analysis_.task_of.at(node)];
      task.on_caller = true;
      task.restriction = "it cuts an argument, or puts a result together";
    }
    if (method.program.twins.empty()) {
      return;
    }
    std::unordered_map<std::string_view, TaskId> earlier;
    for (const TaskId id : IdRange(method.entry, method.exit)) {
      earlier[graph().tasks[id].name] = id;
      const auto twin = method.program.twins.find(graph().tasks[id].name);
      if (twin != method.program.twins.end() && earlier.contains(twin->second)) {  // It may have been fused since.
        graph().keep_together.push_back(
            {{earlier.at(twin->second), id}, "one is the other for a call that is not cut"});
      }
    }
  }

  /// Fills `inputs` and `after` for the tasks of a block, and of the blocks inside them.
  void add_dependences(const MethodAnalysis& method, const std::vector<TaskId>& block) {
    OrderingBuilder ordering;
    for (const TaskId id : block) {
      Task& task = graph().tasks[id];
      ModRef mod_ref;
      std::vector<std::size_t> producers;
      if (jit::Node* node = analysis_.nodes[id]) {
        for (const jit::Value* value : free_values(method.effects, node)) {
          const auto producer = analysis_.task_of.find(value->node());
          if (producer != analysis_.task_of.end() && value->node()->owningBlock() == node->owningBlock()) {
            task.inputs.push_back(producer->second);
            producers.push_back(index(producer->second));
          }
        }
        for (const TaskId inner : graph().subtree(id)) {
          mod_ref.add(method.effects.of.at(analysis_.nodes[inner]), method.aliases);
        }
      } else {
        mod_ref.is_barrier = true;
        if (id == method.entry && id != TaskId{}) {
          producers.push_back(index(id) - 1);  // The exit of the method before.
        }
      }
      for (const std::size_t earlier : ordering.add(index(id), mod_ref, std::move(producers))) {
        task.after.push_back(static_cast<TaskId>(earlier));
      }
      for (const std::vector<TaskId>& inner : task.blocks) {
        add_dependences(method, inner);
      }
    }
  }

  void add_weights(const CopyRules::Source& source, bool takes_gradients) {
    const bool stays = source.first_reader == nullptr || (analysis_.options.weights_stay && source.copyable == nullptr);
    const TaskId reader = stays ? kNone<TaskId> : analysis_.task_of.at(source.first_reader);
    for_each_tensor(source.value, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) {
        return;
      }
      const auto [found, is_new] =
          analysis_.weight_of.try_emplace(tensor.storage().unsafeGetStorageImpl(), graph().weights.next_id());
      if (is_new) {
        const bool named = !source.name.empty() || reader == kNone<TaskId>;
        graph().weights.add({named ? source.name : "constant of " + graph().tasks[reader].name,
                             static_cast<Bytes>(tensor.storage().nbytes())});
      }
      Weight& weight = graph().weights[found->second];
      weight.first_user = std::min(weight.first_user, reader);
      if (takes_gradients) {  // Autograd would keep each copy until the end.
        weight.offload = Offload::kNever;
      }
    });
  }

  template <class Visit>
  void for_each_weight(const CopyRules::Source& source, const Visit& visit) const {
    for_each_tensor(source.value, [&](const at::Tensor& tensor) {
      if (is_plain(tensor)) {
        visit(analysis_.weight_of.at(tensor.storage().unsafeGetStorageImpl()));
      }
    });
  }

  Analysis& analysis_;
  std::string prefix_;
  NodeNames names_;
};

}  // namespace

Analysis analyze(std::vector<Program> programs, const AnalysisOptions& options) {
  Analysis analysis;
  analysis.options = options;
  GraphBuilder builder(analysis);
  analysis.methods.reserve(programs.size());
  for (Program& program : programs) {
    builder.add_method(analysis.methods.emplace_back(std::move(program)));
  }
  builder.add_groups();
  return analysis;
}

Analysis analyze_again(Analysis stale) {
  std::vector<Program> programs;
  programs.reserve(stale.methods.size());
  for (MethodAnalysis& method : stale.methods) {
    programs.push_back(std::move(method.program));
  }
  Analysis analysis = analyze(std::move(programs), stale.options);
  analysis.sharded = std::move(stale.sharded);
  return analysis;
}

std::vector<jit::Value*> free_values(const Effects& effects, jit::Node* node) {
  std::vector<jit::Value*> values;
  std::unordered_set<const jit::Value*> seen;
  const auto use = [&](jit::Value* value) {
    if (seen.insert(value).second) {
      values.push_back(value);
    }
  };
  const auto visit = [&](const auto& self, jit::Node* inner) -> void {
    if (const auto effect = effects.of.find(inner); effect != effects.of.end()) {
      for (const Operand& operand : effect->second.operands) {
        use(operand.value());
      }
    }
    for (jit::Block* block : inner->blocks()) {
      seen.insert(block->inputs().begin(), block->inputs().end());
      for (jit::Node* child : block->nodes()) {
        self(self, child);
        seen.insert(child->outputs().begin(), child->outputs().end());
      }
      for (jit::Value* output : block->outputs()) {
        use(output);
      }
    }
  };
  visit(visit, node);
  return values;
}

}  // namespace cleave
