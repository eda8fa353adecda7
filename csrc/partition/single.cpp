#include "core/fail.h"
#include "core/text.h"
#include "cost/memory.h"
#include "partition/strategy.h"

namespace cleave {

Placement place_on_single(const TaskGraph& graph, const Devices& devices) {
  DeviceId largest{};
  Bytes needed = 0;
  for (const DeviceId id : devices.offered()) {
    Placement placement = all_on(graph, devices, id);
    const Bytes peak = footprint(graph, devices, placement).memory[id].peak;
    if (peak <= devices.capacity(id)) {
      return placement;
    }
    if (devices.capacity(id) >= devices.capacity(largest)) {
      largest = id;
      needed = peak;
    }
  }
  fail("the model needs {} on one device, and the largest, {}, has {}\n  use the strategy auto to spread it",
       format_bytes(needed), devices[largest].name, format_bytes(devices.capacity(largest)));
}

}  // namespace cleave
