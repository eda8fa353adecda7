#include "cost/lowering.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "cost/memory.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

constexpr std::size_t kMostPassedOn = 8;

/// The devices that can run an operator.
DeviceSet devices_for(const Task& task, const Devices& devices) {
  const DeviceSet caller = DeviceSet().set(index(devices.caller()));
  const DeviceSet offered = (task.on_caller ? caller : task.allowed) & devices.offered_set();
  return offered.any() ? offered : caller;
}

bool holds_operators(const TaskGraph& graph, TaskId root) {
  return std::ranges::any_of(graph.subtree(root),
                             [&](TaskId id) { return graph.tasks[id].kind == TaskKind::kCompute; });
}

}  // namespace

Lowering::Lowering(const TaskGraph& graph, const Devices& devices, const CostModel& model,
                   std::span<const TaskGraph> others, Offloaded offloaded)
    : graph(graph),
      others(others),
      devices(devices),
      offloaded(std::move(offloaded)),
      node_of(graph.tasks.size(), kNone<NodeId>) {
  problem.objective = model.objective;
  problem.time_model = model.time_model;
  problem.caller = devices.caller();
  problem.link_costs = link_costs_of(devices, model.costs);
  for (const DeviceId id : devices.ids()) {
    const bool one_stage = model.one_stage_each && devices.is_offered(id) && id != devices.overflow();
    problem.devices.add({.capacity = devices.capacity(id), .blocking = devices.blocks(id), .one_stage = one_stage});
  }
  const std::vector<std::pair<NodeId, NodeId>> order = add_nodes();
  // A region runs in one process, and one that is cut has stages before, inside and after it.
  add_groups(model.one_stage_each ||
             std::ranges::any_of(devices.ids(), [&](DeviceId id) { return devices[id].rank > 0; }));
  add_loads(*this);
  add_tensors_and_times(*this, model.costs);
  problem.connect(order);
}

std::vector<std::pair<NodeId, NodeId>> Lowering::add_nodes() {
  IdVector<TaskId, bool> is_needed(graph.tasks.size(), false);  // Some operator depends on the task.
  for (const TaskId task : std::views::reverse(graph.top_level)) {
    if (is_needed[task] || holds_operators(graph, task)) {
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
    const bool computes = holds_operators(graph, task);
    if (!computes && !is_needed[task]) {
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
    if (!computes && sources.size() <= kMostPassedOn) {
      row_of[task] = static_cast<std::uint32_t>(passed_on.size());
      passed_on.add_row(sources);
      continue;
    }
    for (const TaskId id : graph.subtree(task)) {
      if (computes ? graph.tasks[id].kind != TaskKind::kCompute : id != task) {
        continue;
      }
      const NodeId node =
          problem.nodes.add({.allowed = computes ? devices_for(graph.tasks[id], devices) : devices.offered_set()});
      task_of.add(id);
      has_operators_.add(computes);
      node_of[id] = node_of[task] = node;
      for (const NodeId source : sources) {
        order.emplace_back(source, node);
      }
      sources.assign(1, node);
    }
  }
  return order;
}

IdRange<NodeId> Lowering::nodes_in(TaskId top) const {
  if (node_of[top] == kNone<NodeId>) {
    return {NodeId{}, NodeId{}};
  }
  std::size_t first = index(node_of[top]);
  while (first > 0 && task_of[static_cast<NodeId>(first - 1)] > top) {
    --first;
  }
  return {static_cast<NodeId>(first), static_cast<NodeId>(index(node_of[top]) + 1)};
}

void Lowering::add_groups(bool keeps_regions_whole) {
  if (graph.keep_together.empty() && !keeps_regions_whole) {
    return;
  }
  DisjointSets sets(problem.nodes.size());
  for (const KeepTogether& group : graph.keep_together) {
    const Task& first = graph.tasks[group.tasks.front()];
    NodeId leader = kNone<NodeId>;
    for (const TaskId task : group.tasks) {  // Tasks with one possible device need no group.
      if (!first.on_caller && first.allowed.count() > 1 && node_of[task] != kNone<NodeId>) {
        leader = leader == kNone<NodeId> ? node_of[task] : leader;
        sets.join(index(leader), index(node_of[task]));
      }
    }
  }
  for (std::size_t at = 0; keeps_regions_whole && at < graph.top_level.size(); ++at) {
    std::unordered_map<DeviceSet, NodeId> leaders;  // An operator that a device lacks still falls back by itself.
    for (const NodeId node : nodes_in(graph.top_level[at])) {
      sets.join(index(leaders.try_emplace(problem.nodes[node].allowed, node).first->second), index(node));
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
  // A task that is no node stays beside the one before it in the program, as far as its dependencies allow. A region
  // runs in one piece, in the place of its last operator.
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
    for (const NodeId node : nodes_in(task)) {
      assign(graph, devices, task_of[node], solution.device_of(node), placement.device);
    }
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
    for (const NodeId node : nodes_in(task)) {
      const bool may_join = open != kNone<StageId> && problem.allows(node, solution.device[open]);
      if (has_operators(node) || !may_join) {  // A node without operators joins the open stage if it may.
        const DeviceId device = has_operators(node) ? placement.device[task_of[node]] : DeviceId{};
        const std::uint32_t own = placement.partition.size() == 0 ? partition : placement.partition[task];
        if (open == kNone<StageId> || solution.device[open] != device || own != partition) {
          open = solution.device.add(device);
        }
        partition = own;
      }
      solution.stage[node] = open;
    }
  }
  return solution;
}

DeviceBytes Lowering::true_memory(const Solution& solution) const {
  const Placement placement = raise(solution);
  DeviceBytes worst = peaks(graph, devices, placement);
  for (const TaskGraph& other : others) {
    std::ranges::transform(worst, peaks(other, devices, placement), worst.begin(), std::ranges::max);
  }
  return worst;
}

std::size_t Lowering::true_memory_steps() const {
  std::size_t steps = graph.tasks.size() + graph.steps.size();
  for (const TaskGraph& other : others) {
    steps += other.steps.size();
  }
  return 12 * steps;
}

}  // namespace cleave
