#include "partition/strategy.h"

#include <fmt/ranges.h>

#include <array>
#include <ranges>
#include <utility>

#include "cost/bounds/bounds.h"
#include "cost/evaluate.h"
#include "partition/fx/fx.h"
#include "partition/stream/stream.h"
#include "support/fail.h"
#include "support/progress.h"

namespace cleave {
namespace {

using Strategy = Placed (*)(const Lowering& lowering, const StrategyOptions& options);

template <Placement (*choose)(const TaskGraph&, const Devices&, const StrategyOptions&)>
Placed on_tasks(const Lowering& lowering, const StrategyOptions& options) {
  return evaluate_placement(lowering, choose(lowering.graph, lowering.devices, options));
}

template <Placement (*choose)(const Lowering&, const StrategyOptions&)>
Placed fx_strategy(const Lowering& lowering, const StrategyOptions& options) {
  Placement placement = choose(lowering, options);
  placement.reason = IdVector<TaskId, Reason>(lowering.graph.tasks.size(), Reason::kStrategy);
  return evaluate_placement(lowering, std::move(placement));
}

Strategy find_strategy(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Strategy>, 8> kStrategies{{
      {"auto", place_with_offloading},
      {"single", on_tasks<place_on_single>},
      {"capability", on_tasks<place_by_capability>},
      {"size_based", fx_strategy<place_by_size>},
      {"sparse_nn", fx_strategy<place_sparse_nn>},
      {"cost_aware", fx_strategy<place_cost_aware>},
      {"kl_based", fx_strategy<place_by_kernighan_lin>},
      {"aot_based", fx_strategy<place_ahead_of_time>},
  }};
  for (const auto& [known, strategy] : kStrategies) {
    if (known == name) {
      return strategy;
    }
  }
  fail("there is no strategy '{}'\n  choose one of: {}", name, fmt::join(std::views::keys(kStrategies), ", "));
}

}  // namespace

Placed evaluate_placement(const Lowering& lowering, Placement placement) {
  const Seconds value = value_of(lowering.problem, lowering.lower(placement));
  return {std::move(placement), value, std::min(value, quick_bound(lowering.problem))};
}

void check_strategy(std::string_view name) {
  find_strategy(name);
}

Placed place(const TaskGraph& graph, const Devices& devices, std::string_view strategy, const StrategyOptions& options,
             std::span<const TaskGraph> others) {
  const Progress progress("searching");
  const Lowering lowering(graph, devices, options.model, others);
  Placed placed = find_strategy(strategy)(lowering, options);
  if (options.keys.saturate_host) {
    saturate_host(graph, devices, placed.placement);
  }
  return placed;
}

Placement all_on(const TaskGraph& graph, const Devices& devices, DeviceId device) {
  Labels labels(graph.tasks.size());
  for (const TaskId task : graph.top_level) {
    assign(graph, devices, task, device, labels);
  }
  return make_placement(graph, std::move(labels), graph.top_level);
}

}  // namespace cleave
