#include <algorithm>
#include <map>

#include "cost/additive.h"
#include "cost/lowering.h"

namespace cleave {
namespace {

/// A transfer to or from the caller that depends on one node's device alone, and so is part of that node's time.
struct CallerTransfer {
  NodeId node;
  Problem::Tensor tensor;
  bool returns;
};

/// For each value, the nodes that read it on the example. None stands for the caller.
Rows<ValueId, NodeId> readers_of(const Lowering& lowering) {
  Rows<ValueId, NodeId> readers(lowering.graph.values.size(), [&](const auto& add) {
    for (const Step& step : lowering.graph.steps) {
      for (const Use& use : step.uses) {
        if (use.kind == Use::Kind::kRead && !step.untaken) {
          add(use.value, lowering.operator_node(step.task));
        }
      }
    }
  });
  readers.sort_unique();
  return readers;
}

std::vector<CallerTransfer> add_tensors(Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  Problem& problem = lowering.problem;
  const bool is_additive = lowering.devices.memory_model() == MemoryModel::kAdditive;
  const auto top_of = [&](NodeId node) { return graph.top_of(lowering.task_of[node]); };
  const auto is_in_region = [&](NodeId node) {
    return node != kNone<NodeId> && top_of(node) != lowering.task_of[node];
  };
  const Rows<ValueId, NodeId> all = readers_of(lowering);
  std::vector<CallerTransfer> caller_transfers;
  std::map<std::pair<NodeId, std::vector<NodeId>>, TensorId> earlier_trips;  // By maker and readers.
  std::vector<NodeId> readers;
  for (const ValueId id : graph.values.ids()) {
    const Value& value = graph.values[id];
    if (all[id].empty() || lowering.offloaded.contains(value.weight)) {
      continue;
    }
    const NodeId maker =
        lowering.operator_node(value.weight == kNone<WeightId> ? value.maker : graph.weights[value.weight].first_user);
    // A value belongs to one method, as do all its readers.
    const NodeId any = all[id].front() == kNone<NodeId> ? maker : all[id].front();
    const double count = any == kNone<NodeId> ? 1 : graph.tasks[lowering.task_of[any]].frequency;
    Problem::Tensor tensor{.maker = maker, .bytes = static_cast<double>(value.bytes) * count, .count = count};
    readers.clear();
    std::ranges::copy_if(all[id], std::back_inserter(readers), [&](NodeId reader) {
      return reader != kNone<NodeId> && reader != maker &&
             (maker == kNone<NodeId> || reader > maker || top_of(reader) == top_of(maker));
    });
    if (maker != kNone<NodeId> && all[id].back() == kNone<NodeId>) {
      caller_transfers.push_back({maker, tensor, true});
    }
    if (maker == kNone<NodeId> && readers.size() == 1 && !is_additive) {
      caller_transfers.push_back({readers.front(), tensor, false});
      continue;
    }
    if (readers.empty()) {
      continue;
    }
    const bool touches_region = is_in_region(maker) || std::ranges::any_of(readers, is_in_region);
    if (!is_additive && maker != kNone<NodeId> && graph.values[graph.owner_of(id)].weight != kNone<WeightId>) {
      tensor.weight_copy = value.bytes;
    } else if (is_additive && !touches_region) {  // What a region holds depends on its trips, so it is not certain.
      (is_held_once(graph, id) ? tensor.held_per_device : tensor.held_per_reader) = value.bytes;
    }
    if (touches_region) {
      if (const auto [found, is_new] = earlier_trips.try_emplace({maker, readers}, problem.tensors.next_id());
          !is_new) {
        Problem::Tensor& sum = problem.tensors[found->second];
        sum.bytes += tensor.bytes;
        sum.count += tensor.count;
        sum.weight_copy = std::max(sum.weight_copy, tensor.weight_copy);
        continue;
      }
    }
    problem.tensors.add(tensor);
    problem.readers.add_row(readers);
  }
  return caller_transfers;
}

IdVector<NodeId, Seconds> column_for(const Lowering& lowering, const std::vector<CallerTransfer>& caller_transfers,
                                     const IdVector<TaskId, Seconds>& times, DeviceId device) {
  const DeviceId caller = lowering.devices.caller();
  IdVector<NodeId, Seconds> column(lowering.problem.nodes.size());
  for (const NodeId node : column.ids()) {
    column[node] = times[lowering.task_of[node]];
  }
  for (const CallerTransfer& transfer : caller_transfers) {
    column[transfer.node] += transfer.tensor.time(transfer.returns ? lowering.problem.link_cost(device, caller)
                                                                   : lowering.problem.link_cost(caller, device));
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
    IdVector<NodeId, Seconds> column = column_for(lowering, caller_transfers, times, id);
    problem.devices[id].column = std::ranges::find(problem.times, column) - problem.times.begin();
    if (problem.devices[id].column == problem.times.size()) {
      problem.times.push_back(std::move(column));
    }
  }
}

}  // namespace cleave
