#include "transform/fuse/groups.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "support/disjoint_sets.h"

namespace cleave {
namespace {

/// Groups that are further apart stay apart. That keeps the time linear, and a delayed operator's inputs short-lived.
/// Applying a plan finds its groups anew, so neither limit may ever shrink.
constexpr std::ptrdiff_t kFurthest = 128;
constexpr std::size_t kLargest = 32;

class Grouper {
 public:
  Grouper(const TaskGraph& graph, const std::vector<TaskId>& block)
      : graph_(graph), block_(block), sets_(block.size()) {}

  Grouping run(const Members& members) && {
    for (const TaskId task : block_) {
      order_.push_back({task});
      const std::optional<Member>& member = members[task];
      for (const TaskId producer : graph_.tasks[task].inputs) {
        const std::optional<Member>& other = members[producer];
        if (member && other && member->pattern == other->pattern && member->realm == other->realm &&
            member->shapes == other->shapes) {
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

  /// The earlier group moves up to the later one, and what depends on it moves behind both.
  void try_join(std::size_t earlier, std::size_t later) {
    const auto recent = std::ranges::subrange(order_.end() - std::min(kFurthest, std::ssize(order_)), order_.end());
    const auto find = [&](std::size_t set) {
      return std::ranges::find(recent, set, [&](const auto& each) { return set_of(each[0]); });
    };
    const auto first = find(earlier);
    const auto last = find(later);
    if (first >= last || last == order_.end() || first->size() + last->size() > kLargest) {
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
  DisjointSets sets_;  ///< Over places in the block.
  Grouping order_;
};

}  // namespace

Grouping group_block(const TaskGraph& graph, const std::vector<TaskId>& block, const Members& members) {
  return Grouper(graph, block).run(members);
}

}  // namespace cleave
