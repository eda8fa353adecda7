#include "cost/lowering.h"

#include <algorithm>
#include <ranges>

#include "cost/memory.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

constexpr std::size_t kMostPassedOn = 8;

/// The devices that can run any of a task's operators. Empty, if it has none.
DeviceSet devices_for(const TaskGraph& graph, DeviceId caller, const DeviceSet& offered, TaskId root) {
  DeviceSet any;
  for (const TaskId id : graph.subtree(root)) {
    if (const Task& task = graph.tasks[id]; task.kind == TaskKind::kCompute) {
      any |= task.on_caller ? DeviceSet().set(index(caller)) : task.allowed;
    }
  }
  return (any & offered).any() || any.none() ? any & offered : DeviceSet().set(index(caller));
}

}  // namespace

Lowering::Lowering(const TaskGraph& graph, const Devices& devices, const CostModel& model)
    : graph(graph), devices(devices), node_of(graph.tasks.size(), kNone<NodeId>) {
  problem.objective = model.objective;
  problem.time_model = model.time_model;
  problem.caller = devices.caller();
  problem.link_costs = link_costs_of(devices, model.costs);
  for (const DeviceId id : devices.ids()) {
    problem.devices.add({.capacity = devices.capacity(id), .blocking = devices.blocks(id)});
  }
  const std::vector<std::pair<NodeId, NodeId>> order = add_nodes();
  add_groups();
  add_loads(*this);
  add_tensors_and_times(*this, model.costs);
  problem.connect(order);
}

std::vector<std::pair<NodeId, NodeId>> Lowering::add_nodes() {
  IdVector<TaskId, bool> is_needed(graph.tasks.size(), false);  // Some operator depends on the task.
  const DeviceSet offered = devices.offered_set();
  for (const TaskId task : std::views::reverse(graph.top_level)) {
    if (is_needed[task] || devices_for(graph, devices.caller(), offered, task).any()) {
      for (const TaskId earlier : graph.tasks[task].after) {
        is_needed[earlier] = true;
      }
    }
  }
  std::vector<std::pair<NodeId, NodeId>> order;
  Rows<std::size_t, NodeId> passed_on;
  IdVector<TaskId, std::uint32_t> row_of(graph.tasks.size());
  passed_on.add_row({});
  std::vector<NodeId> sources;
  problem.nodes.reserve(graph.top_level.size());
  for (const TaskId task : graph.top_level) {
    const DeviceSet allowed = devices_for(graph, devices.caller(), offered, task);
    if (allowed.none() && !is_needed[task]) {
      continue;
    }
    sources.clear();
    for (const TaskId earlier : graph.tasks[task].after) {
      const auto nodes = node_of[earlier] == kNone<NodeId> ? passed_on[row_of[earlier]]
                                                           : std::span<const NodeId>(&node_of[earlier], 1);
      sources.insert(sources.end(), nodes.begin(), nodes.end());
    }
    std::ranges::sort(sources);
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    if (allowed.none() && sources.size() <= kMostPassedOn) {
      row_of[task] = static_cast<std::uint32_t>(passed_on.size());
      passed_on.add_row(sources);
      continue;
    }
    const NodeId node = problem.nodes.add({.allowed = allowed.any() ? allowed : offered});
    task_of.add(task);
    has_operators_.add(allowed.any());
    for (const TaskId id : graph.subtree(task)) {
      node_of[id] = node;
    }
    for (const NodeId source : sources) {
      order.emplace_back(source, node);
    }
  }
  return order;
}

void Lowering::add_groups() {
  if (graph.keep_together.empty()) {
    return;
  }
  DisjointSets sets(problem.nodes.size());
  for (const KeepTogether& group : graph.keep_together) {
    const Task& first = graph.tasks[group.tasks.front()];
    for (const TaskId task : group.tasks) {  // Tasks with one possible device need no group.
      if (!first.on_caller && first.allowed.count() > 1) {
        sets.join(index(node_of[group.tasks.front()]), index(node_of[task]));
      }
    }
  }
  std::uint32_t count = 0;
  for (const NodeId node : problem.nodes.ids()) {
    if (const auto id = static_cast<NodeId>(sets.find(index(node))); id != node) {
      Problem::Node& first = problem.nodes[id];
      if (first.group == kNone<GroupId>) {
        first.group = GroupId{count++};
      }
      const DeviceSet both = first.allowed & problem.nodes[node].allowed;
      if (both.any()) {
        first.allowed = both;
      }
    }
  }
  for (const NodeId node : problem.nodes.ids()) {
    const Problem::Node& first = problem.nodes[static_cast<NodeId>(sets.find(index(node)))];
    const DeviceSet both = first.allowed & problem.nodes[node].allowed;
    problem.nodes[node].group = first.group;
    if (both.any()) {
      problem.nodes[node].allowed = both;
    }
  }
}

Placement Lowering::raise(const Solution& solution) const {
  // A task that is no node stays beside the one before it in the program, as far as its dependencies allow.
  const auto last = static_cast<StageId>(std::max<std::size_t>(solution.device.size(), 1) - 1);
  IdVector<TaskId, StageId> stage(graph.tasks.size(), last);
  for (const TaskId task : std::views::reverse(graph.top_level)) {
    if (node_of[task] != kNone<NodeId>) {
      stage[task] = solution.stage[node_of[task]];
    }
    for (const TaskId earlier : graph.tasks[task].after) {
      stage[earlier] = std::min(stage[earlier], stage[task]);
    }
  }
  Placement placement{Labels(graph.tasks.size()), graph.top_level, {}};
  placement.partition = IdVector<TaskId, std::uint32_t>(graph.tasks.size());
  StageId previous{};
  for (const TaskId task : graph.top_level) {
    if (node_of[task] == kNone<NodeId>) {
      StageId wanted = previous;
      for (const TaskId each : graph.tasks[task].after) {
        wanted = std::max(wanted, stage[each]);
      }
      stage[task] = std::min(stage[task], wanted);
    }
    previous = stage[task];
    assign(graph, devices, task, solution.device.size() == 0 ? DeviceId{} : solution.device[previous],
           placement.device);
    placement.partition[task] = static_cast<std::uint32_t>(previous);
  }
  std::ranges::stable_sort(placement.order, {}, [&](TaskId task) { return stage[task]; });
  placement.home = homes_with_first_users(graph, placement.device);
  return placement;
}

Solution Lowering::lower(const Placement& placement) const {
  Solution solution{IdVector<NodeId, StageId>(problem.nodes.size()), {}};
  StageId open = kNone<StageId>;
  std::uint32_t partition = 0;
  for (const TaskId task : placement.order) {
    const NodeId node = node_of[task];
    if (node == kNone<NodeId>) {
      continue;
    }
    // A region's device is that of its least restricted operator. A node without operators joins the open stage.
    DeviceId device =
        open != kNone<StageId> && problem.allows(node, solution.device[open]) ? solution.device[open] : DeviceId{};
    std::size_t most = 0;
    for (const TaskId id : graph.subtree(task)) {
      const Task& each = graph.tasks[id];
      if (const std::size_t choices = each.on_caller ? 1 : 1 + each.allowed.count();
          each.kind == TaskKind::kCompute && choices > most) {
        most = choices;
        device = placement.device[id];
      }
    }
    const std::uint32_t own = placement.partition.size() == 0 || most == 0 ? partition : placement.partition[task];
    if (open == kNone<StageId> || solution.device[open] != device || own != partition) {
      open = solution.device.add(device);
    }
    partition = own;
    solution.stage[node] = open;
  }
  return solution;
}

DeviceBytes Lowering::true_memory(const Solution& solution) const {
  return peaks(graph, devices, raise(solution));
}

}  // namespace cleave
