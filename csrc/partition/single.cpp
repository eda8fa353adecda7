#include <algorithm>

#include "cost/memory.h"
#include "partition/strategy.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {

Placement place_on_single(const TaskGraph& graph, const Devices& devices, const StrategyOptions& /*options*/) {
  DeviceId largest = kNone<DeviceId>;
  const Task* obstacle = nullptr;
  Bytes needed = 0;
  for (const DeviceId id : devices.offered()) {
    const auto barred = std::ranges::find_if(graph.tasks, [&](const Task& task) {
      return task.kind == TaskKind::kCompute && !task.on_caller && !task.allows(id, devices.caller());
    });
    if (barred != graph.tasks.end()) {
      if (obstacle == nullptr) {
        obstacle = &*barred;
      }
      continue;
    }
    Placement placement = all_on(graph, devices, id);
    const Bytes peak = exact_memory(graph, devices, placement).memory[id].peak;
    if (peak <= devices.capacity(id)) {
      return placement;
    }
    if (largest == kNone<DeviceId> || devices.capacity(id) >= devices.capacity(largest)) {
      largest = id;
      needed = peak;
    }
  }
  if (largest == kNone<DeviceId> && obstacle != nullptr) {
    fail_to_place("no one device can take the whole model: {} {}\n  use the strategy auto or capability",
                  obstacle->name, obstacle->restriction);
  }
  fail_to_place("the model needs {} on one device, and the largest, {}, has {}\n  use the strategy auto to spread it",
                format_bytes(needed), devices[largest].name, format_bytes(devices.capacity(largest)));
}

}  // namespace cleave
