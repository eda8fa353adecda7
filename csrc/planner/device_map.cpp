#include <fmt/ranges.h>

#include <set>

#include "graph/constraints.h"
#include "partition/stream/stream.h"
#include "plan/modules.h"
#include "planner/resolve.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

using Map = std::map<std::string, std::string>;

/// The device that computes for the entries `cpu` and `disk`.
DeviceId main_device(const Devices& devices, const PlanOptions& config) {
  DeviceId first = devices.find("cpu");
  if (overflow_of(config) != Overflow::kCompute && objection_to_offloading(devices, config).empty()) {
    for (const auto& entry : config.device_map) {
      first = std::min(first, devices.find(entry.second));
    }
  }
  return first;
}

void check_entries(const Model& model, const Devices& devices, const PlanOptions& config) {
  std::set<std::string> paths(model.source.attributes.begin(), model.source.attributes.end());
  paths.insert("");
  for (const auto& [path, device] : config.device_map) {
    if (!paths.contains(path)) {
      fail(
          "device_map has '{}', which is no module or weight of the model\n  the nearest are: {}\n  a frozen model has "
          "lost its paths, and a wrapper adds to them",
          path, fmt::join(nearest(path, {std::next(paths.begin()), paths.end()}), ", "));
    }
    if (const std::string_view objection = objection_to_offloading(devices, config);
        device == kDisk && !objection.empty()) {
      fail("device_map puts '{}' on disk, which {}", path, objection);
    }
    if (device != kDisk && !devices.is_offered(devices.find(device))) {
      fail("device_map puts '{}' on {}, which is not among the devices\n  they are: {}", path, device,
           fmt::join(devices.offered_names(), ", "));
    }
  }
}

}  // namespace

void offload_as_mapped(const Devices& devices, const PlanOptions& config, TaskGraph& graph) {
  const bool host_computes = devices.host() == kNone<DeviceId> || main_device(devices, config) == devices.find("cpu");
  for (Weight& weight : graph.weights) {
    const Map::value_type* entry = entry_for(config.device_map, weight.name);
    if (entry == nullptr || !weight.can_be_offloaded()) {
      continue;
    }
    if (entry->second == kDisk) {
      weight.offload = Offload::kToFile;
    } else {
      weight.offload =
          !host_computes && devices.find(entry->second) == devices.host() ? Offload::kToHost : Offload::kNever;
    }
  }
}

void follow_device_map(const Devices& devices, const PlanOptions& config, Model& model) {
  const Map& map = config.device_map;
  if (map.empty()) {
    return;
  }
  check_entries(model, devices, config);
  TaskGraph& graph = model.graph;
  offload_as_mapped(devices, config, graph);
  const DeviceId main = main_device(devices, config);
  // Tasks that stay together follow their largest weight.
  const IdVector<TaskId, TaskId> leaders = together_leaders(graph);
  IdVector<TaskId, std::pair<Bytes, const Map::value_type*>> wishes(graph.tasks.size(), {-1, nullptr});
  const auto wish = [&](TaskId task, Bytes bytes, const std::string& path) {
    if (const Map::value_type* entry = entry_for(map, path); entry != nullptr && bytes > wishes[leaders[task]].first) {
      wishes[leaders[task]] = {bytes, entry};
    }
  };
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].kind == TaskKind::kCompute) {
      wish(id, 0, graph.tasks[id].module);
    }
  }
  for (const Weight& weight : graph.weights) {
    if (weight.first_user != kNone<TaskId>) {
      wish(weight.first_user, weight.bytes, weight.name);
    }
  }
  for (const TaskId id : graph.tasks.ids()) {
    Task& task = graph.tasks[id];
    const Map::value_type* entry = wishes[leaders[id]].second;
    if (entry == nullptr || task.kind != TaskKind::kCompute || task.on_caller) {
      continue;
    }
    const bool is_offloaded = entry->second == kDisk || devices.find(entry->second) == devices.find("cpu");
    if (const DeviceId device = is_offloaded ? main : devices.find(entry->second); task.allowed[index(device)]) {
      task.allowed = DeviceSet().set(index(device));
      task.restriction = fmt::format("is on {} by the device_map's entry '{}'", devices[device].name, entry->first);
    }
  }
}

}  // namespace cleave
