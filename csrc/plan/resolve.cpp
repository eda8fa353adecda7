#include "plan/resolve.h"

#include <fmt/ranges.h>

#include <ranges>
#include <set>
#include <unordered_map>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {

Devices devices_of(const Plan& plan) {
  std::vector<Device> devices;
  devices.reserve(plan.devices.size());
  for (const Plan::Device& device : plan.devices) {
    devices.push_back({.device = device.device,
                       .name = device.name,
                       .memory = device.memory,
                       .reserve = device.reserve,
                       .flops = device.flops,
                       .bandwidth = device.bandwidth,
                       .asynchronous = device.asynchronous,
                       .cores = device.cores,
                       .rank = device.rank,
                       .like_cuda = device.like_cuda,
                       .segments = device.segments});
  }
  return {std::move(devices), canonical_device(plan.caller),
          plan.memory_model == "additive" ? MemoryModel::kAdditive : MemoryModel::kPeak, plan.in_flight};
}

std::vector<Stage> stages_of(const Plan& plan, const TaskGraph& graph, const Devices& devices) {
  std::unordered_map<std::string_view, TaskId> tasks;
  for (const TaskId id : graph.tasks.ids()) {
    tasks[graph.tasks[id].name] = id;
  }

  std::vector<Stage> stages;
  std::set<std::string> names;
  for (const Plan::Stage& stage : plan.stages) {
    if (!is_identifier(stage.name) || !names.insert(stage.name).second) {
      fail("the plan has a stage named '{}'\n  give each stage a name of its own, of letters, digits and _",
           stage.name);
    }
    const DeviceId device = devices.find(stage.device);
    if (device == kNone<DeviceId>) {
      fail("{} is on '{}', which is not among the plan's devices\n  they are: {}", stage.name, stage.device,
           fmt::join(devices.offered_names(), ", "));
    }
    stages.push_back({stage.name, device, {}});
    for (const std::string& node : stage.nodes) {
      if (!tasks.contains(node)) {
        const std::vector<std::string> known(std::views::keys(tasks).begin(), std::views::keys(tasks).end());
        fail("{} lists '{}', which is no node of the model\n  the nearest are: {}", stage.name, node,
             fmt::join(nearest(node, known), ", "));
      }
      stages.back().tasks.push_back(tasks.at(node));
    }
  }
  return stages;
}

}  // namespace cleave
