#include "plan/resolve.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "plan/modules.h"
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

void restore_homes(const Plan& plan, const TaskGraph& graph, const Devices& devices, Placement& placement) {
  placement.home = homes_with_first_users(graph, placement.device);
  if (plan.homes.empty()) {
    return;
  }
  if (devices.memory_model() != MemoryModel::kPeak || plan.time_model != "stages" ||
      std::ranges::any_of(plan.devices, std::identity(), &Plan::Device::rank)) {
    fail("the plan has homes, which work on one rank, and not with torch.fx's models\n  remove the key homes");
  }
  placement.refetch = plan.refetch;
  const IdVector<WeightId, std::string> names = weight_names(graph);
  for (const WeightId id : graph.weights.ids()) {
    const auto* const entry =
        entry_for(plan.homes, plan.homes.contains(names[id]) ? names[id] : graph.weights[id].name);
    if (entry == nullptr) {
      continue;
    }
    const DeviceId home = devices.find(entry->second == kDisk ? "cpu" : entry->second);
    if (home == kNone<DeviceId>) {
      fail("homes puts '{}' on '{}', which is not among the plan's devices\n  they are: {}, and {}", entry->first,
           entry->second, fmt::join(devices.offered_names(), ", "), kDisk);
    }
    const Weight& weight = graph.weights[id];
    // An entry for several weights leaves out those that cannot move, such as a norm's statistics.
    const auto is_singled_out = [&] {
      return entry->first == names[id] && std::ranges::count(graph.weights, weight.name, &Weight::name) == 1;
    };
    const bool moves = home != placement.home[id] || entry->second == kDisk;
    if (weight.first_user == kNone<TaskId> || !(weight.can_be_offloaded() || (moves && is_singled_out()))) {
      continue;
    }
    placement.home[id] = home;
    placement.offloaded.insert(id);
    if (entry->second == kDisk) {
      placement.in_file.insert(id);
    }
  }
  std::set<std::string> paths{""};
  for (const WeightId id : graph.weights.ids()) {
    std::string path = graph.weights[id].name;
    while (paths.insert(path).second && path.find('.') != std::string::npos) {
      path.resize(path.rfind('.'));
    }
    paths.insert(names[id]);
  }
  for (const auto& entry : plan.homes) {
    if (!paths.contains(entry.first)) {
      fail("homes has '{}', which is no weight of the model, and no module with one\n  the nearest are: {}",
           entry.first, fmt::join(nearest(entry.first, {std::next(paths.begin()), paths.end()}), ", "));
    }
  }
}

void restore_fetches(const Plan& plan, const TaskGraph& graph, Placement& placement) {
  std::unordered_map<std::string_view, TaskId> tasks;
  for (const TaskId id : plan.fetches.empty() ? IdRange(TaskId{}, TaskId{}) : graph.tasks.ids()) {
    tasks[graph.tasks[id].name] = id;
  }
  for (const Plan::Fetch& fetch : plan.fetches) {
    if (tasks.contains(fetch.node) && tasks.contains(fetch.starts_before)) {
      placement.fetches[tasks.at(fetch.node)] = {tasks.at(fetch.starts_before)};
    }
  }
}

}  // namespace cleave
