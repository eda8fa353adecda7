#include "graph/constraints.h"

#include <algorithm>
#include <map>
#include <set>

#include "support/disjoint_sets.h"
#include "support/fail.h"

namespace cleave {
namespace {

constexpr std::size_t kMostLines = 3;

/// The reasons why the tasks with the same leader as `member` must share a device, for an error message.
std::string bond(const TaskGraph& graph, const IdVector<TaskId, TaskId>& leaders, TaskId member) {
  std::set<std::string> reasons;
  for (const KeepTogether& group : graph.keep_together) {
    if (leaders[group.tasks.front()] == leaders[member]) {
      reasons.insert(group.reason);
    }
  }
  std::string text;
  for (const std::string& reason : reasons) {
    text += (text.empty() ? "" : "; ") + reason;
  }
  return text;
}

/// `own` has the devices that each task's own restrictions allow.
void keep_readers_with_shards(TaskGraph& graph, const IdVector<TaskId, DeviceSet>& own) {
  std::set<std::pair<TaskId, TaskId>> pairs;
  for (const Step& step : graph.steps) {
    for (const Use& use : step.uses) {
      const WeightId id = graph.values[use.value].weight;
      const TaskId first =
          id != kNone<WeightId> && graph.weights[id].is_shard ? graph.weights[id].first_user : step.task;
      if (use.kind == Use::Kind::kRead && first != step.task && first != kNone<TaskId> &&
          own[first] == own[step.task] && graph.tasks[step.task].kind == TaskKind::kCompute &&
          pairs.emplace(first, step.task).second) {
        graph.keep_together.push_back({{first, step.task}, "they read the same shard"});
      }
    }
  }
}

void keep_weight_views_with_readers(TaskGraph& graph, const IdVector<TaskId, DeviceSet>& own) {
  IdVector<TaskId, bool> bound(graph.tasks.size(), false);
  for (const KeepTogether& group : graph.keep_together) {
    for (const TaskId id : group.tasks) {
      bound[id] = true;
    }
  }
  IdVector<TaskId, bool> views_a_weight(graph.tasks.size(), false);
  for (const Step& step : graph.steps) {
    const auto is_of_a_weight = [&](ValueId id) {
      const Value& value = graph.values[id];
      return value.weight != kNone<WeightId> || (value.maker != kNone<TaskId> && views_a_weight[value.maker]);
    };
    for (const Use& use : step.uses) {
      const TaskId view = graph.values[use.value].maker;
      if (use.kind == Use::Kind::kRead && view != kNone<TaskId> && views_a_weight[view] && !bound[view] &&
          graph.tasks[step.task].kind == TaskKind::kCompute && !graph.tasks[step.task].on_caller &&
          (own[view] & own[step.task]) == own[step.task]) {
        bound[view] = true;
        graph.keep_together.push_back({{view, step.task}, "one reads the other's view of a weight"});
      }
    }
    views_a_weight[step.task] =
        !graph.tasks[step.task].on_caller && !step.makes.empty() && std::ranges::all_of(step.makes, [&](ValueId id) {
          return graph.values[id].base != kNone<ValueId> && is_of_a_weight(graph.values[id].base);
        });
  }
}

[[noreturn]] void fail_with_conflict(const TaskGraph& graph, const IdVector<TaskId, TaskId>& leaders,
                                     std::vector<const Restriction*> all) {
  // Drop each restriction without which the conflict remains, so that the message names only those that matter.
  for (std::size_t i = all.size(); i-- > 0;) {
    DeviceSet left = DeviceSet().set();
    for (const Restriction* other : all) {
      if (other != all[i]) {
        left &= other->allowed;
      }
    }
    if (left.none() && all.size() > 1) {
      all.erase(all.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }
  std::string lines;
  bool several_tasks = false;
  for (std::size_t i = 0; i < std::min(all.size(), kMostLines); ++i) {
    lines += fmt::format("\n  {} {}", graph.tasks[all[i]->task].name, all[i]->why);
    several_tasks = several_tasks || all[i]->task != all[0]->task;
  }
  if (several_tasks) {
    lines += "\n  and they must share a device: " + bond(graph, leaders, all[0]->task);
  }
  fail("no device is left for {}{}\n  lift one of these, or add a device that suits, such as cpu",
       graph.tasks[all[0]->task].name, lines);
}

}  // namespace

IdVector<TaskId, TaskId> together_leaders(const TaskGraph& graph) {
  DisjointSets sets(graph.tasks.size());
  for (const KeepTogether& group : graph.keep_together) {
    for (const TaskId task : group.tasks) {
      sets.join(index(group.tasks.front()), index(task));
    }
  }
  IdVector<TaskId, TaskId> leaders;
  for (const TaskId id : graph.tasks.ids()) {
    leaders.add(static_cast<TaskId>(sets.find(index(id))));
  }
  return leaders;
}

void restrict_tasks(TaskGraph& graph, const Devices& devices, std::vector<Restriction> restrictions) {
  const DeviceSet offered = devices.offered_set();
  IdVector<TaskId, DeviceSet> own(graph.tasks.size(), DeviceSet().set());
  for (const Restriction& restriction : restrictions) {
    own[restriction.task] &= restriction.allowed;
  }
  keep_weight_views_with_readers(graph, own);
  keep_readers_with_shards(graph, own);
  const IdVector<TaskId, TaskId> leaders = together_leaders(graph);
  std::set<TaskId> with_caller;
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].kind == TaskKind::kCompute && graph.tasks[id].on_caller) {
      restrictions.push_back({id, DeviceSet().set(index(devices.caller())),
                              fmt::format("runs where the inputs are, on {}: {}", devices[devices.caller()].name,
                                          graph.tasks[id].restriction)});
      with_caller.insert(leaders[id]);
    }
  }
  // The narrowest restriction is the one that explains a node's place best.
  std::ranges::stable_sort(restrictions, {}, [](const Restriction& each) { return each.allowed.count(); });

  struct Shared {
    DeviceSet allowed = DeviceSet().set();
    std::vector<const Restriction*> narrowing;
  };
  std::map<TaskId, Shared> by_leader;
  for (Restriction& restriction : restrictions) {
    const TaskId leader = leaders[restriction.task];
    if (!with_caller.contains(leader)) {
      restriction.allowed &= offered;
    }
    Shared& shared = by_leader[leader];
    if ((shared.allowed & restriction.allowed) != shared.allowed) {
      shared.allowed &= restriction.allowed;
      shared.narrowing.push_back(&restriction);
    }
    if (shared.allowed.none()) {
      fail_with_conflict(graph, leaders, shared.narrowing);
    }
  }
  for (const TaskId id : graph.tasks.ids()) {
    Task& task = graph.tasks[id];
    task.allowed = offered;
    if (const auto found = by_leader.find(leaders[id]); found != by_leader.end()) {
      const Restriction& first = *found->second.narrowing.front();
      task.allowed = found->second.allowed;
      task.restriction = first.task == id
                             ? first.why
                             : fmt::format("stays with {}, which {}", graph.tasks[first.task].name, first.why);
    }
  }
}

}  // namespace cleave
