#include "plan/build.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "plan/edits.h"
#include "plan/parts.h"

namespace cleave {
namespace {

/// One entry for each value and pair of stages. Those of a loop add up over its trips.
std::vector<Plan::Transfer> describe_transfers(const TaskGraph& graph, const Devices& devices,
                                               const Placement& placement,
                                               const IdVector<TaskId, std::string>& stage_of,
                                               const std::vector<Transfer>& transfers, const Costs& costs) {
  const std::vector<LinkCost> link_costs = link_costs_of(devices, costs);
  const Labels& labels = placement.device;
  std::vector<Plan::Transfer> result;
  std::map<std::tuple<std::string, std::string, std::string>, std::size_t> seen;
  for (const Transfer& transfer : transfers) {
    const Value& value = graph.values[transfer.value];
    if (placement.offloaded.contains(value.weight) && graph.tasks[transfer.to].kind == TaskKind::kCompute) {
      continue;  // It is a fetch.
    }
    Plan::Transfer entry{"scalar", "input", stage_of[transfer.to].empty() ? "output" : stage_of[transfer.to], 0};
    if (value.weight != kNone<WeightId>) {
      entry.value = graph.weights[value.weight].name;
      entry.from = "weights";
    } else if (value.maker != kNone<TaskId>) {
      entry.value = graph.tasks[value.maker].name;
      entry.from = stage_of[value.maker].empty() ? "input" : stage_of[value.maker];
      entry.early = !stage_of[transfer.to].empty() && placement.early.contains({value.maker, labels[transfer.to]});
    }
    const auto [found, is_new] = seen.try_emplace({entry.value, entry.from, entry.to}, result.size());
    if (is_new) {
      result.push_back(entry);
    }
    const LinkCost& link_cost = link_costs[(index(transfer.from) * devices.size()) + index(labels[transfer.to])];
    result[found->second].bytes += value.bytes;
    result[found->second].time += link_cost.time(static_cast<double>(value.bytes)) * graph.tasks[transfer.to].frequency;
  }
  return result;
}

/// Lists the cache that lives on the plan's last device so far, and tells its bytes apart from those of the weights.
void describe_cache(const TaskGraph& graph, const Devices& devices, const Homes& homes, DeviceId home, Plan& plan) {
  Plan::Device& device = plan.devices.back();
  for (const WeightId id : graph.weights.ids()) {
    if (const Weight& weight = graph.weights[id]; weight.is_cache && homes[id] == home) {
      plan.cache_tensors.push_back({weight.name, device.name, weight.bytes});
      device.cache_bytes += devices.block(home, weight.bytes);
    }
  }
  device.weight_bytes = std::max<Bytes>(device.weight_bytes - device.cache_bytes, 0);
  device.waiting_bytes += device.cache_bytes / devices.in_flight();
}

/// Adds the homes and the fetches, to a plan that has its devices.
void describe_offloading(const TaskGraph& graph, const Devices& devices, const Placement& placement, Plan& plan) {
  if (placement.offloaded.empty()) {
    return;
  }
  const auto planned = [&](DeviceId id) {
    return std::ranges::find(plan.devices, devices[id].name, &Plan::Device::name);
  };
  plan.refetch = placement.refetch;
  const IdVector<WeightId, std::string> names = weight_names(graph);
  for (const WeightId id : placement.offloaded) {
    const bool in_file = placement.in_file.contains(id);
    plan.homes[names[id]] = in_file ? std::string(kDisk) : devices[placement.home[id]].name;
    planned(placement.home[id])->file_bytes += in_file ? graph.weights[id].bytes : 0;
  }
  std::map<DeviceId, Bytes> in_method;
  for (const TaskId top : placement.order) {
    if (graph.tasks[top].op.empty()) {  // A method's entry or exit.
      in_method.clear();
    }
    for (const TaskId id : graph.subtree(top)) {
      if (const auto found = placement.fetches.find(id); found != placement.fetches.end()) {
        const Fetch& fetch = found->second;
        plan.fetches.push_back({graph.tasks[id].name, graph.tasks[fetch.start].name, fetch.bytes, fetch.time});
        Bytes& most = planned(placement.device[id])->streamed_bytes;
        most = std::max(most, in_method[placement.device[id]] += fetch.bytes);
      }
    }
  }
}

std::string reason_for(const TaskGraph& graph, const Devices& devices, const Decision& decision, TaskId id) {
  const Placement& placement = decision.placement;
  const Task& task = graph.tasks[id];
  if (task.kind != TaskKind::kCompute) {
    return task.kind == TaskKind::kRegion ? "goes where the operators in its blocks go" : "needs no device";
  }
  const DeviceId label = placement.device[id];
  if (placement.fetches.contains(id) && task.restriction.empty()) {
    return label == devices.host() ? "reads its weights from the model's file, as the host has no room for them"
                                   : "fetches its weights on each call, as its device has no room to keep them";
  }
  bool had_a_choice = false;  // Whether an earlier device could have taken it.
  for (const DeviceId earlier : IdRange(DeviceId{}, label)) {
    had_a_choice = had_a_choice || task.allows(earlier, devices.caller());
  }
  if (!had_a_choice) {
    const bool explains = !task.restriction.empty() && (label != DeviceId{} || task.allowed.count() == 1);
    return explains ? task.restriction : "is on the first device, which supports it and has room";
  }
  if (const auto found = decision.why_not_earlier.find(id); found != decision.why_not_earlier.end()) {
    return found->second;
  }
  switch (placement.reason.size() == 0 ? Reason::kNoRoom : placement.reason[id]) {
    case Reason::kSmallGroup:
      return "was in too small a group on an earlier device";
    case Reason::kBookend:
      return "does not compute, and was at the edge of its group on an earlier device";
    case Reason::kQuicker:
      return "is where the search found the plan to be quickest, within memory";
    case Reason::kStrategy:
      return "is in a partition that the strategy put on this device";
    default:
      return "is on a later device: an earlier one had no room for it, or only at the price of more transfers or of "
             "less even headroom";
  }
}

}  // namespace

std::vector<Plan::Reason> group_reasons(const TaskGraph& graph, const std::function<std::string(TaskId)>& why) {
  std::vector<Plan::Reason> reasons;
  std::unordered_map<std::string, std::size_t> seen;
  for (const TaskId id : graph.tasks.ids()) {
    if (!graph.tasks[id].op.empty()) {
      const auto [found, is_new] = seen.try_emplace(why(id), reasons.size());
      if (is_new) {
        reasons.push_back({found->first, {}});
      }
      reasons[found->second].nodes.push_back(graph.tasks[id].name);
    }
  }
  return reasons;
}

Plan build_plan(const Model& model, const Devices& devices, const PlanOptions& options, const Costs& costs,
                const Decision& decision, const ExactMemory& used) {
  const TaskGraph& graph = model.graph;
  const Placement& placement = decision.placement;
  const std::vector<Stage>& stages = decision.stages;
  Plan plan;
  plan.fingerprint = model.source.fingerprint;
  plan.constants = model.source.constants;
  plan.bounds = options.bounds;
  plan.methods = model.source.methods;
  plan.examples = model.source.examples;
  plan.sizing = model.sizing;
  plan.groups = model.groups;
  plan.cuts = model.cuts;
  plan.strategy = options.strategy;
  plan.time_model = options.time_model;
  plan.move_random_ops = options.move_random_ops;
  plan.cache = options.cache;
  plan.donate = options.donate;
  plan.frequency = options.frequency;
  plan.objective = {options.objective, decision.value, decision.lower_bound};
  plan.caller = devices[devices.caller()].device;
  plan.in_flight = devices.in_flight();
  plan.memory_model = devices.memory_model() == MemoryModel::kPeak ? "peak" : "additive";
  for (const DeviceId id : devices.ids()) {
    if (devices.is_offered(id) || std::ranges::count(stages, id, &Stage::device) > 0) {
      const Device& device = devices[id];
      const MemoryUse& use = used.memory[id];
      plan.devices.push_back({device.name, device.device, device.memory, devices.reserve(id), use.weights,
                              use.workspace, use.branches, use.peak, use.waiting, device.cores, device.rank,
                              device.flops, device.bandwidth, device.asynchronous, 0, use.segments, device.like_cuda,
                              device.segments});
      describe_cache(graph, devices, placement.home, id, plan);
    }
  }

  describe_offloading(graph, devices, placement, plan);
  plan.stages = describe_stages(graph, devices, placement, stages);
  IdVector<TaskId, std::string> stage_of(graph.tasks.size());
  for (const Stage& stage : stages) {
    for (const TaskId task : stage.tasks) {
      for (const TaskId id : graph.subtree(task)) {
        stage_of[id] = stage.name;
      }
    }
  }
  for (const Task& task : graph.tasks) {
    if (task.kind == TaskKind::kRegion && !stages.empty()) {
      Plan::Region& region = plan.regions.emplace_back(Plan::Region{task.name, {}});
      for (const std::vector<TaskId>& block : task.blocks) {
        region.blocks.push_back(names_of(graph, block));
      }
    }
  }
  plan.transfers = describe_transfers(graph, devices, placement, stage_of, used.transfers, costs);
  plan.reasons = decision.reasons;
  if (plan.reasons.empty() && !stages.empty()) {
    plan.reasons = group_reasons(graph, [&](TaskId id) { return reason_for(graph, devices, decision, id); });
  }
  plan.nodes = describe_nodes(model, devices, placement, costs);
  plan.links = describe_links(devices, costs);
  schedule_stages(graph, devices, placement, stages, plan);
  seal(plan);
  return plan;
}

}  // namespace cleave
