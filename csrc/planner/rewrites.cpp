#include "planner/rewrites.h"

#include <map>
#include <tuple>

#include "graph/constraints.h"
#include "planner/resolve.h"
#include "planner/selector.h"

namespace cleave {
namespace {

/// For each task of the original, those of the rewritten graph that come from it.
using Successors = Rows<TaskId, TaskId>;

void carry_constraints(const TaskGraph& before, const Successors& successors, const Devices& devices,
                       TaskGraph& after) {
  for (const KeepTogether& group : before.keep_together) {
    KeepTogether& carried = after.keep_together.emplace_back(KeepTogether{{}, group.reason});
    for (const TaskId task : group.tasks) {
      carried.tasks.insert(carried.tasks.end(), successors[task].begin(), successors[task].end());
    }
  }
  std::vector<Restriction> restrictions;
  for (const TaskId id : before.tasks.ids()) {
    const Task& task = before.tasks[id];
    for (const TaskId successor : successors[id]) {
      after.tasks[successor].lacking |= task.lacking;
      after.tasks[successor].on_caller |= task.on_caller;
      if (task.kind == TaskKind::kCompute && !task.restriction.empty()) {
        restrictions.push_back({successor, task.allowed, task.restriction});
      }
    }
  }
  restrict_tasks(after, devices, std::move(restrictions));
}

IdVector<TaskId, Seconds> carry_times(const PlanRequest& original, const Rewritten& rewritten, DeviceId device) {
  const Devices& devices = original.devices;
  const IdVector<TaskId, Seconds> given =
      task_times(original.model.graph, devices, original.options.model.costs, device);
  const IdVector<TaskId, Seconds> before = roofline(original.model.graph, rates_of(devices[device]));
  const IdVector<TaskId, Seconds> after = roofline(rewritten.model.graph, rates_of(devices[device]));
  IdVector<TaskId, Seconds> times(after.size());
  for (const TaskId task : times.ids()) {
    Seconds estimated = 0;
    for (const TaskId origin : rewritten.origins[task]) {
      times[task] += given[origin];
      estimated += before[origin];
    }
    if (after[task] < estimated) {
      times[task] *= after[task] / estimated;
    }
  }
  return times;
}

StrategyOptions carry_options(const PlanRequest& original, const Rewritten& rewritten) {
  StrategyOptions options = original.options;
  options.node_to_partition.clear();
  for (const DeviceId device : original.devices.ids()) {
    if (options.model.costs.has_times(device)) {
      options.model.costs.times[device] = carry_times(original, rewritten, device);
    }
  }
  return options;
}

}  // namespace

IdVector<TaskId, std::size_t> constraint_classes(const PlanRequest& request) {
  const TaskGraph& graph = request.model.graph;
  IdVector<TaskId, std::vector<std::string>> kept_with(graph.tasks.size());
  const Selector select(graph);
  for (const std::string& name : request.options.keys.keep_together) {
    for (const TaskId task : select(name, "keep_together")) {
      kept_with[task].push_back(name);
    }
  }
  const std::map<TaskId, std::int64_t>& partitions = request.options.node_to_partition;
  std::map<std::tuple<std::string, bool, std::int64_t, std::vector<std::string>>, std::size_t> numbers;
  IdVector<TaskId, std::size_t> classes;
  for (const TaskId id : graph.tasks.ids()) {
    const Task& task = graph.tasks[id];
    const std::int64_t partition = partitions.contains(id) ? partitions.at(id) : -1;
    const std::tuple key(task.allowed.to_string(), task.on_caller, partition, kept_with[id]);
    classes.add(numbers.try_emplace(key, numbers.size()).first->second);
  }
  return classes;
}

PlanRequest carry_over(const PlanRequest& original, Rewritten rewritten) {
  const Successors successors(original.model.graph.tasks.size(), [&](const auto& add) {
    for (const TaskId task : rewritten.origins.ids()) {
      for (const TaskId origin : rewritten.origins[task]) {
        add(origin, task);
      }
    }
  });
  carry_constraints(original.model.graph, successors, original.devices, rewritten.model.graph);
  offload_as_mapped(original.devices, original.options.keys, rewritten.model.graph);

  StrategyOptions options = carry_options(original, rewritten);
  for (const auto& [task, partition] : original.options.node_to_partition) {
    for (const TaskId successor : successors[task]) {
      options.node_to_partition[successor] = partition;
    }
  }
  return {std::move(rewritten.model), original.devices, std::move(options)};
}

PlanRequest resolve_pieces(const PlanRequest& original, Rewritten rewritten) {
  apply_restrictions(original.devices, original.options.keys, rewritten.model);
  StrategyOptions options = carry_options(original, rewritten);
  return {std::move(rewritten.model), original.devices, std::move(options)};
}

}  // namespace cleave
