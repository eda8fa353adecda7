#include "partition/strategy.h"

#include <fmt/ranges.h>

#include <array>
#include <ranges>
#include <utility>

#include "core/fail.h"

namespace cleave {

Strategy find_strategy(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Strategy>, 3> kStrategies{{
      {"auto", place_by_filling},
      {"single", place_on_single},
      {"capability", place_by_capability},
  }};
  for (const auto& [known, strategy] : kStrategies) {
    if (known == name) {
      return strategy;
    }
  }
  fail("there is no strategy '{}'\n  choose one of: {}", name, fmt::join(std::views::keys(kStrategies), ", "));
}

Placement all_on(const TaskGraph& graph, const Devices& devices, DeviceId device) {
  Placement placement{Labels(graph.tasks.size()), graph.top_level};
  for (const TaskId task : graph.top_level) {
    assign(graph, devices, task, device, placement.device);
  }
  return placement;
}

}  // namespace cleave
