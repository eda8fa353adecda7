#include <fmt/ranges.h>

#include <set>

#include "graph/constraints.h"
#include "planner/resolve.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

using Map = std::map<std::string, std::string>;

void check_entries(const Model& model, const Devices& devices, const Map& map) {
  std::set<std::string> paths(model.source.attributes.begin(), model.source.attributes.end());
  paths.insert("");
  for (const auto& [path, device] : map) {
    if (!paths.contains(path)) {
      fail(
          "device_map has '{}', which is no module or weight of the model\n  the nearest are: {}\n  a frozen model has "
          "lost its paths, and a wrapper adds to them",
          path, fmt::join(nearest(path, {std::next(paths.begin()), paths.end()}), ", "));
    }
    if (!devices.is_offered(devices.find(device))) {
      fail("device_map puts '{}' on {}, which is not among the devices\n  they are: {}", path, device,
           fmt::join(devices.offered_names(), ", "));
    }
  }
}

}  // namespace

const Map::value_type* entry_for(const Map& map, std::string path) {
  while (!map.contains(path) && !path.empty()) {
    const std::size_t dot = path.rfind('.');
    path.resize(dot == std::string::npos ? 0 : dot);
  }
  const auto found = map.find(path);
  return found == map.end() ? nullptr : &*found;
}

void follow_device_map(const Devices& devices, const Map& map, Model& model) {
  if (map.empty()) {
    return;
  }
  check_entries(model, devices, map);
  TaskGraph& graph = model.graph;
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
    if (const DeviceId device = devices.find(entry->second); task.allowed[index(device)]) {
      task.allowed = DeviceSet().set(index(device));
      task.restriction = fmt::format("is on {} by the device_map's entry '{}'", devices[device].name, entry->first);
    }
  }
}

}  // namespace cleave
