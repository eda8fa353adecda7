#include <algorithm>
#include <map>

#include "frontend/machine.h"
#include "graph/placement.h"
#include "plan/resolve.h"
#include "support/fail.h"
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

Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices) {
  const Devices devices = devices_of(plan);
  Layout layout;
  layout.stages = stages_of(plan, analysis.graph, devices);
  layout.placement = placement_of(analysis.graph, layout.stages);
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
