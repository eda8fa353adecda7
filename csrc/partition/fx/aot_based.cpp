#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "cost/memory.h"
#include "partition/fx/fx.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

using Partition = std::int64_t;

/// The partition that the user gave a node, or nothing if it is no operator.
std::optional<Partition> partition_of(const Lowering& lowering, const StrategyOptions& options, NodeId node) {
  if (!lowering.has_operators(node)) {
    return std::nullopt;
  }
  const auto found = options.node_to_partition.find(lowering.task_of[node]);
  if (found == options.node_to_partition.end()) {
    fail_to_place(
        "node_to_partition lacks {}\n  give it, or a module that holds it, a partition; \"\" is the whole model",
        lowering.graph.tasks[lowering.task_of[node]].name);
  }
  return found->second;
}

const std::vector<std::int64_t>& devices_of(const Devices& devices, const StrategyOptions& options,
                                            Partition partition) {
  const auto found = options.keys.partition_to_devices.find(partition);
  if (found == options.keys.partition_to_devices.end() || found->second.empty()) {
    fail_to_place("partition_to_devices gives no device for partition {}\n  list one, by its place in devices, from 0",
                  partition);
  }
  for (const std::int64_t id : found->second) {
    if (id < 0 || std::cmp_greater_equal(id, devices.offered_names().size())) {
      fail_to_place(
          "partition_to_devices puts partition {} on device {}, which does not exist\n  they count from 0: {}",
          partition, id, fmt::join(devices.offered_names(), ", "));
    }
  }
  return found->second;
}

/// The partitions in an order in which they can run.
std::vector<Partition> running_order(const Problem& problem, const IdVector<NodeId, std::optional<Partition>>& given) {
  std::map<Partition, std::set<Partition>> needs;
  std::map<NodeId, std::set<Partition>> passed_on;
  for (const NodeId node : given.ids()) {
    const std::optional<Partition>& own = given[node];
    std::set<Partition>& sources = own ? needs[*own] : passed_on[node];
    for (const NodeId earlier : problem.before[node]) {
      if (const std::optional<Partition>& source = given[earlier]) {
        sources.insert(*source);
      } else {
        sources.insert(passed_on[earlier].begin(), passed_on[earlier].end());
      }
    }
  }
  std::map<Partition, std::vector<Partition>> users;
  std::vector<Partition> order;
  for (auto& [partition, sources] : needs) {
    sources.erase(partition);
    for (const Partition source : sources) {
      users[source].push_back(partition);
    }
    if (sources.empty()) {
      order.push_back(partition);
    }
  }
  for (std::size_t at = 0; at < order.size(); ++at) {
    for (const Partition user : users[order[at]]) {
      needs[user].erase(order[at]);
      if (needs[user].empty()) {
        order.push_back(user);
      }
    }
  }
  if (order.size() < needs.size()) {
    Partition on_cycle = std::ranges::find_if(needs, [](const auto& each) { return !each.second.empty(); })->first;
    for (std::size_t step = 0; step < needs.size(); ++step) {
      on_cycle = *needs[on_cycle].begin();
    }
    fail_to_place(
        "the partitions form a cycle: {} needs {}, which in turn depends on it\n  cut one of them in two; both parts "
        "may be on one device",
        on_cycle, *needs[on_cycle].begin());
  }
  return order;
}

}  // namespace

Placement place_ahead_of_time(const Lowering& lowering, const StrategyOptions& options) {
  refuse_without_operators(lowering, "aot_based");
  const Problem& problem = lowering.problem;
  const Devices& devices = lowering.devices;
  IdVector<NodeId, std::optional<Partition>> given;
  for (const NodeId node : problem.nodes.ids()) {
    given.add(partition_of(lowering, options, node));
  }
  const std::vector<Partition> order = running_order(problem, given);
  std::map<Partition, StageId> stage_of;
  Solution solution{IdVector<NodeId, StageId>(given.size()), {}};
  std::size_t ways = 0;
  for (const Partition partition : order) {
    stage_of[partition] = solution.device.add({});
    ways = std::max(ways, devices_of(devices, options, partition).size());
  }
  for (const NodeId node : given.ids()) {
    for (const NodeId earlier : problem.before[node]) {
      solution.stage[node] = std::max(solution.stage[node], solution.stage[earlier]);
    }
    if (const std::optional<Partition>& own = given[node]) {
      solution.stage[node] = stage_of[*own];
    }
  }

  Placement placement;
  for (std::size_t way = 0; way < ways; ++way) {
    for (const auto& [partition, stage] : stage_of) {
      const std::vector<std::int64_t>& ids = devices_of(devices, options, partition);
      solution.device[stage] = static_cast<DeviceId>(ids[way < ids.size() ? way : 0]);
    }
    for (const NodeId node : given.ids()) {
      const Task& task = lowering.graph.tasks[lowering.task_of[node]];
      // Inside a region, an operator that the device lacks falls back by itself.
      if (task.kind == TaskKind::kCompute && !task.on_caller && task.parent == kNone<TaskId> &&
          !task.allows(solution.device_of(node), problem.caller)) {
        fail_to_place(
            "{} is in partition {}, on {}, but it {}\n  move it to another partition, or change partition_to_devices",
            task.name, order[index(solution.stage[node])], devices[solution.device_of(node)].name, task.restriction);
      }
    }
    Placement raised = lowering.raise(solution);
    if (way == 0) {
      placement = std::move(raised);
    } else {
      placement.copies.push_back(std::move(raised.device));
    }
  }
  const MemoryUses memory = exact_memory(lowering.graph, devices, placement).memory;
  for (const DeviceId id : memory.ids()) {
    if (memory[id].peak > devices.capacity(id)) {
      fail_to_place("the partitions on {} need {}, and it has {}\n  move some of their nodes, or give it more memory",
                    devices[id].name, format_bytes(memory[id].peak), format_bytes(devices.capacity(id)));
    }
  }
  return placement;
}

}  // namespace cleave
