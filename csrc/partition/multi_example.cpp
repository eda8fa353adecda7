#include <algorithm>

#include "partition/memory_budget.h"
#include "partition/strategy.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr int kMostRoundsOverExamples = 16;

DeviceBytes peaks_of(const ExactMemory& used) {
  DeviceBytes peaks;
  for (const MemoryUse& use : used.memory) {
    peaks.add(use.peak);
  }
  return peaks;
}

}  // namespace

Placed place_for_all(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                     std::string_view strategy, const StrategyOptions& options) {
  Placed placed = place(graph, devices, strategy, options, others);
  if (others.empty()) {
    return placed;
  }
  const Seconds bound = placed.lower_bound;  // Later rounds' bounds hold only for their reduced memory.
  MemoryBudget budget(devices.capacities(), MemoryBudget::Backoff::kWholeExcess);
  DeviceBytes worst;
  bool fits_all = false;
  budget.retry(kMostRoundsOverExamples, [&](int round) {
    try {
      if (round > 0) {
        placed = place(graph, devices.with_capacities(budget.room()), strategy, options);
      }
    } catch (const NoPlacement&) {
      return;
    }
    worst = peaks_of(worst_memory(graph, others, devices, placed.placement));
    fits_all = budget.admit(worst, [&] { return peaks_of(exact_memory(graph, devices, placed.placement)); });
  });
  if (fits_all) {
    placed.lower_bound = std::min(bound, placed.value);
    return placed;
  }
  std::string shortage;
  for (const DeviceId id : devices.ids()) {
    if (worst[id] > devices.capacity(id)) {
      shortage = fmt::format("{} would need {}, and has {}", devices[id].name, format_bytes(worst[id]),
                             format_bytes(devices.capacity(id)));
    }
  }
  // If one example does not fit even alone, let `place` throw its more specific error.
  for (const TaskGraph& other : others) {
    place(other, devices, "auto", {});
  }
  fail_to_place(
      "no placement was found that fits all the examples, and all later calls with them\n  on the last that was tried, "
      "{}\n  give the devices more memory, or make a plan for each example",
      shortage);
}

}  // namespace cleave
