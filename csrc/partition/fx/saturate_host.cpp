#include <algorithm>

#include "cost/memory.h"
#include "partition/fx/fx.h"

namespace cleave {

void saturate_host(const TaskGraph& graph, const Devices& devices, Placement& placement) {
  DeviceSet busy;
  IdVector<DeviceId, DeviceSet> may_replace(devices.size(), DeviceSet().set());
  for (const TaskId id : graph.tasks.ids()) {
    if (const Task& task = graph.tasks[id]; task.kind == TaskKind::kCompute) {
      busy.set(index(placement.device[id]));
      may_replace[placement.device[id]] &= task.on_caller ? DeviceSet() : task.allowed;
      for (const Labels& copy : placement.copies) {
        busy.set(index(copy[id]));
      }
    }
  }
  std::vector<DeviceId> originals;
  std::vector<DeviceId> idle;
  for (const DeviceId id : devices.offered()) {
    if (id == devices.overflow()) {
      continue;
    }
    if (busy[index(id)]) {
      originals.push_back(id);
    } else {
      idle.push_back(id);
    }
  }
  const DeviceBytes held = peaks(graph, devices, placement);
  std::ranges::stable_sort(originals, std::greater{}, [&](DeviceId id) { return held[id]; });
  std::ranges::stable_sort(idle, {}, [&](DeviceId id) { return devices.capacity(id); });

  while (!originals.empty()) {
    Labels copy = placement.device;
    for (const DeviceId original : originals) {
      const auto found = std::ranges::find_if(idle, [&](DeviceId id) {
        return may_replace[original][index(id)] && held[original] <= devices.capacity(id);
      });
      if (found == idle.end()) {
        return;
      }
      for (const TaskId id : graph.tasks.ids()) {
        if (placement.device[id] == original && !graph.tasks[id].on_caller) {
          copy[id] = *found;
        }
      }
      idle.erase(found);
    }
    // Another kind of device may round its allocations up further.
    if (within_memory(devices, exact_memory(graph, devices, relabelled(graph, placement, copy)).memory)) {
      placement.copies.push_back(std::move(copy));
    }
  }
}

}  // namespace cleave
