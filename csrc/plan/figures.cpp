#include <algorithm>
#include <map>

#include "plan/parts.h"

namespace cleave {
namespace {

/// For each compute task, the most that its device holds while the top-level task around it runs.
IdVector<TaskId, Bytes> memory_during(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  MemoryTracker tracker(graph, devices, placement.order, {});
  tracker.place_weights(placement);
  IdVector<TaskId, Bytes> memory(graph.tasks.size());
  const auto for_operators = [&](TaskId top, const auto& visit) {
    for (const TaskId id : graph.subtree(top)) {
      if (graph.tasks[id].kind == TaskKind::kCompute) {
        visit(id, placement.device[id]);
      }
    }
  };
  for (const TaskId top : placement.order) {
    for_operators(top, [&](TaskId /*id*/, DeviceId device) { tracker.reset_most_live(device); });
    tracker.run(top, placement.device);
    for_operators(top, [&](TaskId id, DeviceId device) {
      memory[id] = std::max(tracker.totals(device).most_live, tracker.totals(device).live);
    });
  }
  for (const TaskId top : placement.order) {
    for_operators(top, [&](TaskId id, DeviceId device) {
      memory[id] += tracker.totals(device).peak() - tracker.totals(device).most_live;
    });
  }
  return memory;
}

}  // namespace

std::vector<Plan::Node> describe_nodes(const Model& model, const Devices& devices, const Placement& placement,
                                       const Costs& costs) {
  const TaskGraph& graph = model.graph;
  IdVector<TaskId, Bytes> weights(graph.tasks.size());
  for (const Weight& weight : graph.weights) {
    if (weight.first_user != kNone<TaskId> && !weight.is_cache) {
      weights[weight.first_user] += weight.bytes;
    }
  }
  IdVector<TaskId, Bytes> outputs(graph.tasks.size());
  for (const Step& step : graph.steps) {
    Bytes made = 0;
    for (const ValueId value : step.makes) {
      made += graph.values[value].storage;
    }
    outputs[step.task] = std::max(outputs[step.task], made);
  }
  std::map<DeviceId, IdVector<TaskId, Seconds>> times;
  const auto time_on = [&](DeviceId device, TaskId task) {
    if (!times.contains(device)) {
      times[device] = task_times(graph, devices, costs, device);
    }
    return times[device][task];
  };
  const IdVector<TaskId, Bytes> memory = memory_during(graph, devices, placement);
  std::vector<Plan::Node> nodes;
  for (const TaskId top : placement.order) {
    for (const TaskId id : graph.subtree(top)) {
      if (graph.tasks[id].kind != TaskKind::kCompute) {
        continue;
      }
      nodes.push_back({graph.tasks[id].name, time_on(placement.device[id], id), weights[id], outputs[id], memory[id]});
      if (const auto fetch = placement.fetches.find(id); fetch != placement.fetches.end()) {
        nodes.back().wait = fetch->second.wait;
      }
      if (const auto bound = model.bounds.find(id); bound != model.bounds.end()) {
        nodes.back().bound = bound->second;
      }
      for (const DeviceId device : devices.ids()) {
        if (graph.tasks[id].lacking[index(device)]) {
          nodes.back().unsupported_on.push_back(devices[device].name);
        }
        if (costs.has_times(device)) {
          nodes.back().measured[devices[device].name] = time_on(device, id) / graph.tasks[id].frequency;
        }
      }
    }
  }
  return nodes;
}

std::vector<Link> describe_links(const Devices& devices, const Costs& costs) {
  const std::vector<LinkCost> link_costs = link_costs_of(devices, costs);
  const std::vector<LinkCost> nominal = link_costs_of(devices, {});
  std::vector<Link> links;
  for (const DeviceId from : devices.ids()) {
    for (const DeviceId to : devices.ids()) {
      const std::size_t there = (index(from) * devices.size()) + index(to);
      const std::size_t back = (index(to) * devices.size()) + index(from);
      if ((link_costs[there] != nominal[there] || link_costs[back] != nominal[back]) &&
          link_costs[there].per_byte > 0) {
        links.push_back(
            {devices[from].name, devices[to].name, 1 / link_costs[there].per_byte, link_costs[there].latency});
      }
    }
  }
  return links;
}

}  // namespace cleave
