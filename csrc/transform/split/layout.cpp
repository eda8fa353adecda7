#include <algorithm>
#include <map>

#include "frontend/machine.h"
#include "graph/placement.h"
#include "plan/modules.h"
#include "plan/resolve.h"
#include "support/fail.h"
#include "support/text.h"
#include "transform/split/rewrite.h"

namespace cleave {
namespace {

std::set<EarlySend> early_sends_of(const Plan& plan, const TaskGraph& graph, const std::vector<Stage>& stages) {
  std::multimap<std::string_view, DeviceId> targets;  // By the name of the node that makes the tensor.
  for (const Plan::Transfer& transfer : plan.transfers) {
    const auto stage = transfer.early ? std::ranges::find(stages, transfer.to, &Stage::name) : stages.end();
    if (stage != stages.end()) {
      targets.emplace(transfer.value, stage->device);
    }
  }
  std::set<EarlySend> sends;
  for (const TaskId task : graph.top_level) {
    for (auto [target, end] = targets.equal_range(graph.tasks[task].name); target != end; ++target) {
      sends.emplace(task, target->second);
    }
  }
  return sends;
}

}  // namespace

Bytes spare_on_host(const Plan& plan) {
  const auto host = std::ranges::find_if(plan.devices, std::identity(), &Plan::Device::file_bytes);
  return host == plan.devices.end() || !host->memory ? kUnlimited : capacity_of(*host).value_or(0) - host->peak_bytes;
}

void check_room_without_file(const Relocator& relocator, Bytes spare) {
  if (const Bytes bytes = relocator.bytes_without_file(); bytes > spare) {
    fail(
        "the plan leaves weights in the model's file, and {} of them are in none, where the host has {} to spare\n  "
        "give the model as the path of its file, or save the split with the plan and load that",
        format_bytes(bytes), format_bytes(spare));
  }
}

bool holds_any(const c10::IValue& value, const Analysis& analysis, const Offloaded& weights) {
  bool holds = false;
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    const auto weight = analysis.weight_of.find(is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr);
    holds = holds || (weight != analysis.weight_of.end() && weights.contains(weight->second));
  });
  return holds;
}

Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices) {
  const Devices devices = devices_of(plan);
  Layout layout;
  layout.spare_on_host = spare_on_host(plan);
  layout.stages = stages_of(plan, analysis.graph, devices);
  layout.placement = placement_of(analysis.graph, layout.stages);
  restore_homes(plan, analysis.graph, devices, layout.placement);
  restore_fetches(plan, analysis.graph, layout.placement);
  verify(analysis.graph, devices, layout.placement, layout.stages, {});
  layout.placement.early = early_sends_of(plan, analysis.graph, layout.stages);
  for (const DeviceId id : devices.ids()) {
    layout.devices.add(to_torch_device(devices[id].device));
    if (needs_devices && std::ranges::count(layout.stages, id, &Stage::device) > 0 && !is_present(layout.devices[id])) {
      fail(
          "the plan uses {}, which this machine lacks\n  save the split for another machine: cleave split, or save "
          "with the plan",
          devices[id].device);
    }
  }
  return layout;
}

}  // namespace cleave
