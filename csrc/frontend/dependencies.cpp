#include "frontend/dependencies.h"

#include <algorithm>
#include <map>

namespace cleave {
namespace {

/// What a task and its descendants do to memory that is written to somewhere.
struct Footing {
  std::map<std::size_t, bool> families;  ///< Whether each is written, or only read.
  bool barrier = false;
  bool random = false;
};

Footing footing_of(const MethodAnalysis& method, const Analysis& analysis, TaskId root) {
  Footing footing;
  for (const TaskId id : analysis.graph.subtree(root)) {
    const Effect& effect = method.effects.of.at(analysis.nodes[id]);
    footing.barrier = footing.barrier || effect.side_effects || effect.kind == TaskKind::kGlue;
    footing.random = footing.random || effect.random;
    for (const Operand& operand : effect.operands) {
      const auto found = method.aliases.family_of.find(operand.value());
      if (found != method.aliases.family_of.end() && method.aliases.families[found->second].mutated) {
        footing.families[found->second] |= operand.written;
        footing.barrier = footing.barrier || (operand.written && method.aliases.families[found->second].external);
      }
    }
  }
  return footing;
}

class BlockOrder {
 public:
  explicit BlockOrder(TaskGraph& graph) : graph_(graph) {}

  void add(TaskId task, const Footing& footing, std::vector<TaskId> after) {
    after.push_back(last_barrier_);
    if (footing.barrier) {
      after.insert(after.end(), since_barrier_.begin(), since_barrier_.end());
      since_barrier_.clear();
      last_barrier_ = task;
    } else {
      since_barrier_.push_back(task);
    }
    if (footing.random) {
      after.push_back(std::exchange(last_random_, task));
    }
    for (const auto& [family, written] : footing.families) {
      History& history = histories_[family];
      after.push_back(history.writer);
      if (written) {
        after.insert(after.end(), history.readers.begin(), history.readers.end());
        history = {task, {}};
      } else {
        history.readers.push_back(task);
      }
    }
    std::erase(after, kNone<TaskId>);
    std::ranges::sort(after);
    after.erase(std::ranges::unique(after).begin(), after.end());
    graph_.tasks[task].after = std::move(after);
  }

 private:
  struct History {
    TaskId writer = kNone<TaskId>;
    std::vector<TaskId> readers;
  };

  TaskGraph& graph_;
  TaskId last_barrier_ = kNone<TaskId>;
  TaskId last_random_ = kNone<TaskId>;
  std::vector<TaskId> since_barrier_;
  std::unordered_map<std::size_t, History> histories_;
};

}  // namespace

void add_dependencies(const MethodAnalysis& method, const std::vector<TaskId>& body, Analysis& analysis) {
  BlockOrder order(analysis.graph);
  for (const TaskId task : body) {
    jit::Node* node = analysis.nodes[task];
    if (node == nullptr) {
      // An entry follows the previous method's exit, which is the task just before it.
      const bool follows = task == method.entry && task != TaskId{};
      order.add(task, {.families = {}, .barrier = true},
                {follows ? static_cast<TaskId>(index(task) - 1) : kNone<TaskId>});
      continue;
    }
    std::vector<TaskId> producers;
    for (const jit::Value* value : free_values(method.effects, node)) {
      const auto producer = analysis.task_of.find(value->node());
      if (producer != analysis.task_of.end() && value->node()->owningBlock() == node->owningBlock()) {
        producers.push_back(producer->second);
      }
    }
    analysis.graph.tasks[task].inputs = producers;
    order.add(task, footing_of(method, analysis, task), std::move(producers));
    for (const std::vector<TaskId>& block : analysis.graph.tasks[task].blocks) {
      add_dependencies(method, block, analysis);
    }
  }
}

}  // namespace cleave
