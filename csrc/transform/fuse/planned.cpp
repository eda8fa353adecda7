#include "transform/fuse/planned.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "support/fail.h"
#include "transform/fuse/costs.h"
#include "transform/fuse/fuse.h"
#include "transform/fuse/kept.h"

namespace cleave {
namespace {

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
  add_costs_of_groups(original, applied.groups, fused);
  return fused;
}

AppliedGroups apply_recorded(Analysis& analysis, const std::vector<FusedGroup>& recorded, const Model* sized) {
  std::unordered_map<std::string_view, std::size_t> group_of;
  for (std::size_t number = 0; number < recorded.size(); ++number) {
    for (const std::string& node : recorded[number].nodes) {
      group_of[node] = number;
    }
  }
  std::vector<ChosenGroup> groups = c10::fmap(
      recorded, [](const FusedGroup& each) { return ChosenGroup{{}, each.name.find(kKeptName) != std::string::npos}; });
  for (const MethodAnalysis& method : analysis.methods) {
    const std::unordered_set<const jit::Node*> on_weights =
        nodes_on_weights(method, [](const jit::Node* /*node*/) { return true; });
    for (jit::Node* node : method.effects.order) {
      const TaskId task = analysis.task_of.at(node);
      const auto found = group_of.find(analysis.graph.tasks[task].name);
      if (found != group_of.end() && can_leave_the_host(method.effects, node) &&
          as_operation_of_a_group(method, node) && (!groups[found->second].is_kept || on_weights.contains(node))) {
        groups[found->second].tasks.push_back(task);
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
                         const FusionScope& scope) {
  const IdVector<TaskId, std::size_t> classes = constraint_classes(request);
  Permits permits(analysis.graph.tasks.size());
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const TaskId id = analysis.task_of.at(node);
      const bool is_placed = scope.devices.size() > 0;
      // A branch or a loop that spans devices has none of its own.
      const bool is_on_host =
          !is_placed || (scope.devices[id] != kNone<DeviceId> && request.devices[scope.devices[id]].device == "cpu");
      const std::size_t host = is_placed && is_on_host ? index(scope.devices[id]) + 1 : 0;
      permits[id] = {can_leave_the_host(method.effects, node) && (is_on_host || !scope.only_on_host),
                     scope.packs && is_on_host,
                     ((scope.ignores_constraints ? 0 : classes[id]) * (kMostDevices + 1)) + host};
    }
  }
  const std::vector<ChosenGroup> groups =
      choose_groups(analysis.graph, find_members(analysis, request.model, permits), /*lone_ops=*/false);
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
