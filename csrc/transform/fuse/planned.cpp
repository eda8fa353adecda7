#include "transform/fuse/planned.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "support/fail.h"
#include "transform/fuse/fuse.h"

namespace cleave {
namespace {

/// Off the host, a group runs its original operators, and so takes their memory and their traffic.
void add_unfused_costs(const TaskGraph& before, const std::vector<AppliedGroup>& groups, Rewritten& fused) {
  IdVector<TaskId, Bytes> workspace(before.tasks.size());
  IdVector<TaskId, Bytes> moved(before.tasks.size());
  for (const Step& step : before.steps) {
    moved[step.task] = std::max(moved[step.task], bytes_moved(before, step));
    workspace[step.task] = std::max(workspace[step.task], step.workspace);
  }
  std::unordered_map<TaskId, Bytes> inner_bytes;  // By a group's first member.
  for (const AppliedGroup& group : groups) {
    inner_bytes[group.tasks.front()] = group.inner_bytes;
  }
  for (Step& step : fused.model.graph.steps) {
    const std::vector<TaskId>& members = fused.origins[step.task];
    if (members.empty() || !inner_bytes.contains(members.front())) {
      continue;
    }
    Bytes most_workspace = 0;
    Bytes traffic = 0;
    std::uint32_t calls = 0;
    for (const TaskId member : members) {
      most_workspace = std::max(most_workspace, workspace[member]);
      traffic += moved[member];
      calls += moved[member] > 0 ? 1 : 0;
    }
    step.unfused_workspace = std::max<Bytes>(inner_bytes.at(members.front()) + most_workspace - step.workspace, 0);
    step.unfused_traffic = std::max<Bytes>(traffic - bytes_moved(fused.model.graph, step), 0);
    step.unfused_calls = std::max(calls, 1U) - 1;
  }
}

/// Analyses and sizes the methods again, after `applied` has been fused into their graphs.
Rewritten size_fused(Analysis& analysis, const AppliedGroups& applied, const Model& original,
                     const Examples& examples) {
  const std::vector<std::pair<TaskId, TaskId>> boundaries =
      c10::fmap(analysis.methods, [](const MethodAnalysis& method) { return std::pair(method.entry, method.exit); });
  analysis = analyze_again(std::move(analysis));
  Rewritten fused{build_model(analysis, examples), Origins(analysis.graph.tasks.size())};
  fused.model.source = original.source;
  fused.model.cuts = original.cuts;
  fused.model.groups = c10::fmap(applied.groups, [](const AppliedGroup& each) { return each.group; });
  for (const auto& [node, task] : analysis.task_of) {
    fused.origins[task] = applied.origins.at(node);
  }
  for (std::size_t i = 0; i < boundaries.size(); ++i) {
    fused.origins[analysis.methods[i].entry] = {boundaries[i].first};
    fused.origins[analysis.methods[i].exit] = {boundaries[i].second};
  }
  add_unfused_costs(original.graph, applied.groups, fused);
  return fused;
}

AppliedGroups apply_recorded(Analysis& analysis, const std::vector<FusedGroup>& recorded, const Model* sized) {
  std::unordered_map<std::string_view, std::size_t> group_of;
  for (std::size_t number = 0; number < recorded.size(); ++number) {
    for (const std::string& node : recorded[number].nodes) {
      group_of[node] = number;
    }
  }
  Groups groups(recorded.size());
  for (const MethodAnalysis& method : analysis.methods) {
    for (jit::Node* node : method.effects.order) {
      const TaskId task = analysis.task_of.at(node);
      const auto found = group_of.find(analysis.graph.tasks[task].name);
      if (found != group_of.end() && can_be_fused(method, node)) {
        groups[found->second].push_back(task);
      }
    }
  }
  AppliedGroups applied = apply_groups(analysis, groups, sized);
  std::map<std::string, std::vector<std::string>> made;
  for (const AppliedGroup& each : applied.groups) {
    made[each.group.name] = each.group.nodes;
  }
  for (const FusedGroup& group : recorded) {
    if (made[group.name] != group.nodes) {
      fail(
          "the nodes that the plan gives for {} do not fuse into a group of that name\n  plan again, and leave the "
          "groups as they are",
          group.name);
    }
  }
  return applied;
}

}  // namespace

PlanRequest fuse_request(Analysis& analysis, const PlanRequest& request, const Examples& examples,
                         const Labels& only_on_host) {
  const IdVector<TaskId, std::size_t> classes = constraint_classes(request);
  Members members = find_members(analysis, request.model);
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const TaskId id = analysis.task_of.at(node);
      std::optional<Member>& member = members[id];
      const DeviceId device = only_on_host.size() == 0 ? DeviceId{} : only_on_host[id];
      if (member && can_leave_the_host(method.effects, node) &&
          (only_on_host.size() == 0 || request.devices[device].device == "cpu")) {
        member->constraint_class = (classes[id] * kMostDevices) + index(device);
      } else {
        member.reset();
      }
    }
  }
  const Groups groups = choose_groups(analysis.graph, members, /*lone_ops=*/false);
  if (groups.empty()) {
    return request;
  }
  const AppliedGroups applied = apply_groups(analysis, groups, &request.model);
  return carry_over(request, size_fused(analysis, applied, request.model, examples));
}

void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups) {
  if (!groups.empty()) {
    apply_recorded(analysis, groups, nullptr);
    analysis = analyze_again(std::move(analysis));
  }
}

Model fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups, const Model& original,
                      const Examples& examples) {
  return size_fused(analysis, apply_recorded(analysis, groups, &original), original, examples).model;
}

}  // namespace cleave
