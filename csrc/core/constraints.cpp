#include "core/constraints.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/disjoint_sets.h"
#include "core/fail.h"

namespace cleave {
namespace {

constexpr std::size_t kMostLines = 4;

/// Why the given tasks, which have one leader, must share a device.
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

[[noreturn]] void fail_with_conflict(const TaskGraph& graph, const IdVector<TaskId, TaskId>& leaders,
                                     std::vector<const Restriction*> all) {
  // A pin often makes everything before it beside the point.
  for (std::size_t i = all.size(); i-- > 0;) {
    DeviceSet left = DeviceSet().set();
    for (const Restriction* other : all) {
      left &= other == all[i] ? left : other->allowed;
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
  DeviceSet offered;
  for (const DeviceId id : devices.offered()) {
    offered.set(index(id));
  }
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
    restriction.allowed &= with_caller.contains(leader) ? restriction.allowed : offered;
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
