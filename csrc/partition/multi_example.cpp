#include "partition/multi_example.h"

#include <algorithm>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr int kMostRoundsOverExamples = 16;

}  // namespace

Placed place_for_all(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                     std::string_view strategy, const StrategyOptions& options) {
  Placed placed = place(graph, devices, strategy, options);
  if (others.empty()) {
    return placed;
  }
  const Seconds bound = placed.lower_bound;  // Later ones hold only for the tightened devices.
  Devices tightened = devices;
  std::string shortage;
  for (int round = 0; round < kMostRoundsOverExamples; ++round) {
    const MemoryUses own = exact_memory(graph, devices, placed.placement).memory;
    const MemoryUses worst = worst_memory(graph, others, devices, placed.placement).memory;
    if (within_memory(devices, worst)) {
      placed.lower_bound = std::min(bound, placed.value);
      return placed;
    }
    for (const DeviceId id : devices.ids()) {
      if (const Bytes excess = worst[id].peak - devices.capacity(id); excess > 0) {
        tightened.tighten(id, own[id].peak - excess);
        shortage = fmt::format("{} would need {}, and has {}", devices[id].name, format_bytes(worst[id].peak),
                               format_bytes(devices.capacity(id)));
      }
    }
    try {
      placed = place(graph, tightened, strategy, options);
    } catch (const NoPlacement&) {
      break;
    }
  }
  // An example that fits nowhere by itself has the better message.
  for (const TaskGraph& other : others) {
    place(other, devices, "auto", {});
  }
  fail_to_place(
      "no placement was found that fits all the examples\n  on the last that was tried, {}\n  give the devices more "
      "memory, or make a plan for each example",
      shortage);
}

}  // namespace cleave
