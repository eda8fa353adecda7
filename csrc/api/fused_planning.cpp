#include "api/fused_planning.h"

#include <algorithm>
#include <map>

#include "frontend/selector.h"
#include "graph/constraints.h"
#include "kernels/group.h"
#include "support/fail.h"
#include "transform/fuse/fuse.h"

namespace cleave {
namespace {

/// For each task of the original, the one that it is or is part of.
using Successors = IdVector<TaskId, TaskId>;

Members members_within_constraints(const Analysis& analysis, const SizedGraph& sized, const StrategyOptions& options,
                                   const Config& config, const Devices& devices, const Labels& homes) {
  IdVector<TaskId, std::vector<std::string>> kept_with(sized.graph.tasks.size());
  const Selector select(analysis);
  for (const std::string& name : config.keep_together) {
    for (const TaskId task : select(name, "keep_together")) {
      kept_with[task].push_back(name);
    }
  }
  Members members = find_members(analysis, sized);
  std::map<std::tuple<std::string, bool, DeviceId, std::int64_t, std::vector<std::string>>, std::size_t> realms;
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const TaskId id = analysis.task_of.at(node);
      std::optional<Member>& member = members[id];
      const DeviceId home = member && homes.size() > 0 ? homes[id] : kNone<DeviceId>;
      if (!member || !can_leave_the_host(method.effects, node) ||
          (home != kNone<DeviceId> && devices[home].device != "cpu")) {
        member.reset();
        continue;
      }
      const Task& task = sized.graph.tasks[id];
      const std::int64_t partition = options.node_to_partition.contains(id) ? options.node_to_partition.at(id) : -1;
      member->realm =
          realms.try_emplace({task.allowed.to_string(), task.on_caller, home, partition, kept_with[id]}, realms.size())
              .first->second;
    }
  }
  return members;
}

Successors find_successors(const TaskGraph& before, const TaskGraph& after, const std::vector<AppliedGroup>& groups) {
  std::unordered_map<std::string_view, TaskId> named;
  for (const TaskId id : after.tasks.ids()) {
    named[after.tasks[id].name] = id;
  }
  Successors successors;
  for (const Task& task : before.tasks) {
    successors.add(named[task.name]);
  }
  for (const AppliedGroup& each : groups) {
    for (const TaskId task : each.tasks) {
      successors[task] = named.at(each.group.name);
    }
  }
  return successors;
}

void carry_constraints(const TaskGraph& before, const Successors& successors, const Devices& devices,
                       TaskGraph& after) {
  for (const KeepTogether& group : before.keep_together) {
    after.keep_together.push_back(
        {c10::fmap(group.tasks, [&](TaskId task) { return successors[task]; }), group.reason});
  }
  std::vector<Restriction> restrictions;
  for (const TaskId id : before.tasks.ids()) {
    after.tasks[successors[id]].lacking |= before.tasks[id].lacking;
    if (const Task& task = before.tasks[id]; task.kind == TaskKind::kCompute && !task.restriction.empty()) {
      restrictions.push_back({successors[id], task.allowed, task.restriction});
    }
  }
  restrict_tasks(after, devices, std::move(restrictions));
}

void add_unfused_costs(const TaskGraph& before, const Successors& successors, const std::vector<AppliedGroup>& groups,
                       TaskGraph& after) {
  IdVector<TaskId, Bytes> workspace(after.tasks.size());
  IdVector<TaskId, Bytes> moved(before.tasks.size());
  for (const Step& step : before.steps) {
    moved[step.task] = std::max(moved[step.task], bytes_moved(before, step));
    workspace[successors[step.task]] = std::max(workspace[successors[step.task]], step.workspace);
  }
  std::unordered_map<TaskId, const AppliedGroup*> group_of;
  for (const AppliedGroup& each : groups) {
    group_of[successors[each.tasks.front()]] = &each;
  }
  for (Step& step : after.steps) {
    if (const auto found = group_of.find(step.task); found != group_of.end()) {
      step.unfused_workspace = std::max<Bytes>(found->second->inner_bytes + workspace[step.task] - step.workspace, 0);
      Bytes traffic = 0;
      for (const TaskId member : found->second->tasks) {
        traffic += moved[member];
      }
      step.unfused_traffic = std::max<Bytes>(traffic - bytes_moved(after, step), 0);
    }
  }
}

/// A group takes its members' time, less the share that the roofline says it saves.
void carry_times(const TaskGraph& before, const Successors& successors, const std::vector<AppliedGroup>& groups,
                 const TaskGraph& after, const Devices& devices, Costs& costs) {
  for (const DeviceId device : devices.ids()) {
    if (!costs.has_times(device)) {
      continue;
    }
    const IdVector<TaskId, Seconds> given = task_times(before, devices, costs, device);
    const IdVector<TaskId, Seconds> unfused = roofline(before, rates_of(devices[device]));
    const IdVector<TaskId, Seconds> fused = roofline(after, rates_of(devices[device]));
    IdVector<TaskId, Seconds> times(after.tasks.size(), 0);
    for (const TaskId task : before.tasks.ids()) {
      times[successors[task]] += given[task];
    }
    for (const AppliedGroup& each : groups) {
      Seconds whole = 0;
      for (const TaskId task : each.tasks) {
        whole += unfused[task];
      }
      const TaskId group = successors[each.tasks.front()];
      times[group] *= fused[group] < whole ? fused[group] / whole : 1;
    }
    costs.times[device] = std::move(times);
  }
}

std::vector<AppliedGroup> fuse_exactly(Analysis& analysis, const std::vector<FusedGroup>& groups,
                                       const Members& members) {
  register_fused_operators();
  std::vector<AppliedGroup> replaced = fuse_graphs(analysis, members, /*lone_ops=*/false);
  std::map<std::string, std::vector<std::string>> made;
  for (const AppliedGroup& each : replaced) {
    made[each.group.name] = each.group.nodes;
  }
  for (const FusedGroup& group : groups) {
    if (made[group.name] != group.nodes) {
      fail(
          "the nodes that the plan gives for {} do not fuse into a group of that name\n  plan again, and leave the "
          "groups as they are",
          group.name);
    }
  }
  analysis = analyze_again(std::move(analysis));
  return replaced;
}

}  // namespace

std::vector<FusedGroup> fuse_to_plan(Analysis& analysis, SizedGraph& sized, StrategyOptions& options,
                                     const std::vector<Inputs>& examples, const Devices& devices, const Config& config,
                                     const Labels& homes) {
  register_fused_operators();
  const std::vector<AppliedGroup> groups = fuse_graphs(
      analysis, members_within_constraints(analysis, sized, options, config, devices, homes), /*lone_ops=*/false);
  if (groups.empty()) {
    return {};
  }
  analysis = analyze_again(std::move(analysis));
  const TaskGraph before = std::exchange(sized, size_values(analysis, examples)).graph;
  const Successors successors = find_successors(before, sized.graph, groups);
  carry_constraints(before, successors, devices, sized.graph);
  add_unfused_costs(before, successors, groups, sized.graph);
  carry_times(before, successors, groups, sized.graph, devices, options.model.costs);
  for (const auto& [task, partition] : std::exchange(options.node_to_partition, {})) {
    options.node_to_partition[successors[task]] = partition;
  }
  return c10::fmap(groups, [](const AppliedGroup& each) { return each.group; });
}

void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups) {
  if (!groups.empty()) {
    fuse_exactly(analysis, groups, members_of(analysis, groups));
  }
}

SizedGraph size_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups,
                           const std::vector<Inputs>& examples) {
  SizedGraph before = size_values(analysis, examples);
  if (groups.empty()) {
    return before;
  }
  const Members sized = find_members(analysis, before);
  Members members = members_of(analysis, groups);
  for (const TaskId id : members.ids()) {
    if (std::optional<Member>& member = members[id]) {
      member->bytes = sized[id].value_or(Member()).bytes;
    }
  }
  const std::vector<AppliedGroup> made = fuse_exactly(analysis, groups, members);
  SizedGraph after = size_values(analysis, examples);
  add_unfused_costs(before.graph, find_successors(before.graph, after.graph, made), made, after.graph);
  return after;
}

}  // namespace cleave
