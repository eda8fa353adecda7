#include <algorithm>
#include <map>

#include "cost/additive.h"
#include "cost/lowering.h"

namespace cleave {
namespace {

/// A transfer to or from the caller that depends on one node's device alone, and so is part of that node's time.
struct CallerTransfer {
  NodeId node;
  double bytes;
  bool returns;
};

NodeId node_at(const Lowering& lowering, TaskId task) {
  const bool computes = task != kNone<TaskId> && lowering.graph.tasks[task].kind == TaskKind::kCompute;
  return computes ? lowering.node_of[task] : kNone<NodeId>;
}

/// For each value, the nodes that read it on the example. None stands for the caller.
Rows<ValueId, NodeId> readers_of(const Lowering& lowering) {
  Rows<ValueId, NodeId> readers(lowering.graph.values.size(), [&](const auto& add) {
    for (const Step& step : lowering.graph.steps) {
      for (const Use& use : step.uses) {
        if (use.kind == Use::Kind::kRead && !step.untaken) {
          add(use.value, node_at(lowering, step.task));
        }
      }
    }
  });
  readers.sort_unique();
  return readers;
}

std::vector<CallerTransfer> add_tensors(Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  const bool is_additive = lowering.devices.memory_model() == MemoryModel::kAdditive;
  const Rows<ValueId, NodeId> all = readers_of(lowering);
  std::vector<CallerTransfer> caller_transfers;
  std::vector<NodeId> readers;
  for (const ValueId id : graph.values.ids()) {
    const Value& value = graph.values[id];
    const NodeId maker =
        node_at(lowering, value.weight == kNone<WeightId> ? value.maker : graph.weights[value.weight].first_user);
    // A value belongs to one method, as do all its readers.
    const NodeId any = all[id].empty() || all[id].front() == kNone<NodeId> ? maker : all[id].front();
    const double bytes =
        static_cast<double>(value.bytes) * (any == kNone<NodeId> ? 1 : graph.tasks[lowering.task_of[any]].frequency);
    readers.clear();
    std::ranges::copy_if(all[id], std::back_inserter(readers), [&](NodeId reader) {
      return reader != kNone<NodeId> && (maker == kNone<NodeId> || reader > maker);
    });
    if (maker != kNone<NodeId> && !all[id].empty() && all[id].back() == kNone<NodeId>) {
      caller_transfers.push_back({maker, bytes, true});
    }
    const bool once = is_held_once(graph, id);
    if (maker == kNone<NodeId> && readers.size() == 1 && !is_additive) {
      caller_transfers.push_back({readers.front(), bytes, false});
    } else if (!readers.empty()) {
      // What a region holds depends on its trips and its fallbacks, so it is not certain.
      const auto is_region = [&](NodeId node) {
        return node != kNone<NodeId> && graph.tasks[lowering.task_of[node]].kind == TaskKind::kRegion;
      };
      const Bytes held = is_additive && !is_region(maker) && std::ranges::none_of(readers, is_region) ? value.bytes : 0;
      lowering.problem.tensors.add({maker, bytes, once ? 0 : held, once ? held : 0});
      lowering.problem.readers.add_row(readers);
    }
  }
  return caller_transfers;
}

/// Adds the cost of the operators inside regions that `device` cannot run: their time on the fallback device, and the
/// transfers of their tensors there and back.
void add_fallbacks(const Lowering& lowering, const Costs& costs, DeviceId device, IdVector<NodeId, Seconds>& column) {
  const TaskGraph& graph = lowering.graph;
  std::map<DeviceId, IdVector<TaskId, Seconds>> elsewhere;
  Labels labels(graph.tasks.size());
  IdVector<TaskId, bool> seen(graph.tasks.size(), false);
  for (const Step& step : graph.steps) {
    const Task& task = graph.tasks[step.task];
    if (task.kind != TaskKind::kCompute || task.parent == kNone<TaskId> || step.untaken ||
        task.allows(device, lowering.devices.caller())) {
      continue;
    }
    assign(graph, lowering.devices, step.task, device, labels);
    const DeviceId other = labels[step.task];
    if (!elsewhere.contains(other)) {
      elsewhere[other] = task_times(graph, lowering.devices, costs, other);
    }
    Seconds& time = column[lowering.node_of[step.task]];
    time += seen[step.task] ? 0 : elsewhere[other][step.task];
    seen[step.task] = true;
    for (const Use& use : step.uses) {
      if (const Value& value = graph.values[use.value]; use.kind == Use::Kind::kRead && value.maker != kNone<TaskId>) {
        time += lowering.problem.link_cost(device, other).time(static_cast<double>(value.bytes));
      }
    }
    for (const ValueId made : step.makes) {
      time += lowering.problem.link_cost(other, device).time(static_cast<double>(graph.values[made].bytes));
    }
  }
}

IdVector<NodeId, Seconds> column_for(const Lowering& lowering, const Costs& costs,
                                     const std::vector<CallerTransfer>& caller_transfers,
                                     const IdVector<TaskId, Seconds>& times, DeviceId device) {
  const DeviceId caller = lowering.devices.caller();
  IdVector<NodeId, Seconds> column(lowering.problem.nodes.size());
  bool has_regions = false;
  for (const NodeId node : column.ids()) {
    const TaskId top = lowering.task_of[node];
    const TaskId end = index(node) + 1 < column.size() ? lowering.task_of[static_cast<NodeId>(index(node) + 1)]
                                                       : lowering.graph.tasks.next_id();
    column[node] = times[top];
    for (const TaskId id : IdRange(static_cast<TaskId>(index(top) + 1), end)) {
      if (lowering.node_of[id] == node) {
        has_regions = true;
        column[node] += lowering.graph.tasks[id].allows(device, caller) ? times[id] : 0;
      }
    }
  }
  if (has_regions) {
    add_fallbacks(lowering, costs, device, column);
  }
  for (const CallerTransfer& transfer : caller_transfers) {
    const LinkCost& link_cost =
        transfer.returns ? lowering.problem.link_cost(device, caller) : lowering.problem.link_cost(caller, device);
    column[transfer.node] += link_cost.time(transfer.bytes);
  }
  return column;
}

}  // namespace

void add_tensors_and_times(Lowering& lowering, const Costs& costs) {
  const std::vector<CallerTransfer> caller_transfers = add_tensors(lowering);
  Problem& problem = lowering.problem;
  IdVector<TaskId, Seconds> times;
  std::optional<Rates> plain;  // The rates behind `times`, unless it holds measured or given times.
  for (const DeviceId id : problem.devices.ids()) {
    if (const Rates rates = rates_of(lowering.devices[id]); costs.has_times(id) || plain != rates) {
      times = task_times(lowering.graph, lowering.devices, costs, id);
      plain = costs.has_times(id) ? std::nullopt : std::optional(rates);
    }
    IdVector<NodeId, Seconds> column = column_for(lowering, costs, caller_transfers, times, id);
    problem.devices[id].column = std::ranges::find(problem.times, column) - problem.times.begin();
    if (problem.devices[id].column == problem.times.size()) {
      problem.times.push_back(std::move(column));
    }
  }
}

}  // namespace cleave
