#include <algorithm>
#include <unordered_set>

#include "support/disjoint_sets.h"
#include "transform/fuse/fuse.h"

namespace cleave {
namespace {

struct Limits {
  std::ptrdiff_t distance = PTRDIFF_MAX;  ///< Entries of the order that are further apart than this are not joined.
  std::size_t size = SIZE_MAX;
};

/// The limits keep grouping linear in time, and bound how long a delayed operator keeps its inputs alive.
constexpr Limits kLimitsOfChoice{128, 32};

/// Sweeps over a block, and joins tasks with those whose results they take, unless that would make a cycle.
class Grouper {
 public:
  Grouper(const TaskGraph& graph, const std::vector<TaskId>& block, Limits limits)
      : graph_(graph), block_(block), limits_(limits), sets_(block.size()) {}

  Groups run(const std::function<bool(TaskId, TaskId)>& belong_together) && {
    for (const TaskId task : block_) {
      order_.push_back({task});
      for (const TaskId producer : graph_.tasks[task].inputs) {
        if (belong_together(producer, task)) {
          try_join(set_of(producer), set_of(task));
        }
      }
    }
    return std::move(order_);
  }

 private:
  std::size_t set_of(TaskId task) { return sets_.find(std::ranges::lower_bound(block_, task) - block_.begin()); }

  bool comes_after(const std::vector<TaskId>& tasks, const std::unordered_set<std::size_t>& sets) {
    return std::ranges::any_of(tasks, [&](TaskId task) {
      return std::ranges::any_of(graph_.tasks[task].after, [&](TaskId each) { return sets.contains(set_of(each)); });
    });
  }

  /// Merges the earlier group into the later one's place. The entries between that depend on it move after both.
  void try_join(std::size_t earlier, std::size_t later) {
    const auto oldest = order_.rbegin() + std::min(limits_.distance, std::ssize(order_));
    const auto find = [&](std::size_t set) {
      const auto found =
          std::ranges::find(order_.rbegin(), oldest, set, [&](const auto& each) { return set_of(each[0]); });
      return found == oldest ? order_.end() : std::prev(found.base());
    };
    const auto first = find(earlier);
    const auto last = find(later);
    if (first >= last || last == order_.end() || first->size() + last->size() > limits_.size) {
      return;
    }
    std::unordered_set<std::size_t> dependents{earlier};
    for (auto between = first + 1; between != last; ++between) {
      if (comes_after(*between, dependents)) {
        dependents.insert(set_of(between->front()));
      }
    }
    dependents.erase(earlier);
    if (comes_after(*last, dependents)) {
      return;
    }
    last->insert(last->end(), first->begin(), first->end());
    std::ranges::sort(*last);
    std::stable_partition(first + 1, last + 1, [&](const auto& each) { return !dependents.contains(set_of(each[0])); });
    order_.erase(first);
    sets_.join(earlier, later);
  }

  const TaskGraph& graph_;
  const std::vector<TaskId>& block_;
  Limits limits_;
  DisjointSets sets_;  ///< Over indices into `block_`.
  Groups order_;
};

}  // namespace

std::vector<ChosenGroup> choose_groups(const TaskGraph& graph, const Members& members, bool lone_ops) {
  const auto are_alike = [&](TaskId producer, TaskId task) {
    const std::optional<Member>& a = members[producer];
    const std::optional<Member>& b = members[task];
    const auto is_kept = [](const Member& each) { return each.role == Member::Role::kKept; };
    return a && b && is_kept(*a) == is_kept(*b) && a->pattern == b->pattern &&
           a->constraint_class == b->constraint_class && a->shapes == b->shapes;
  };
  std::vector<ChosenGroup> groups;
  const auto choose_in = [&](const std::vector<TaskId>& block) {
    for (std::vector<TaskId>& tasks : Grouper(graph, block, kLimitsOfChoice).run(are_alike)) {
      const std::optional<Member>& first = members[tasks.front()];
      if (!first) {
        continue;
      }
      const bool is_kept = first->role == Member::Role::kKept;
      if (std::ranges::any_of(tasks, [&](TaskId task) { return members[task].value().is_worth_a_group; }) ||
          (!is_kept && tasks.size() > 1) || (lone_ops && first->role == Member::Role::kElementwise)) {
        groups.push_back({std::move(tasks), is_kept});
      }
    }
  };
  choose_in(graph.top_level);
  for (const Task& task : graph.tasks) {
    for (const std::vector<TaskId>& inner : task.blocks) {
      choose_in(inner);
    }
  }
  return groups;
}

Groups gather_groups(const TaskGraph& graph, const std::vector<TaskId>& block, const IdVector<TaskId, int>& group_of) {
  return Grouper(graph, block, {}).run([&](TaskId a, TaskId b) {
    return group_of[a] >= 0 && group_of[a] == group_of[b];
  });
}

}  // namespace cleave
