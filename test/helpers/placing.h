#pragma once

#include <random>

#include "graph/placement.h"
#include "helpers/graphs.h"
#include "partition/strategy.h"

namespace cleave::test {

/// A chain of operators, each given as its weight and its output, in multiples of `unit`.
inline TaskGraph chain(const std::vector<std::pair<Bytes, Bytes>>& layers, Bytes unit = 1 << 20) {
  GraphBuilder builder(unit);
  ValueId value = GraphBuilder::input();
  for (const auto& [weight, output] : layers) {
    value = builder.op({value}, output * unit, weight * unit);
  }
  return builder.finish({value});
}

/// Each operator reads two of the last four values, and a few read another's weight. It returns what nothing reads.
inline TaskGraph random_graph(std::size_t operators, unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](std::size_t count) { return static_cast<Bytes>(random() % count); };
  GraphBuilder builder(4);
  std::vector<ValueId> values{GraphBuilder::input()};
  std::vector<ValueId> unread;
  while (values.size() <= operators) {
    const auto recent = [&] { return values.end()[-1 - below(std::min<std::size_t>(values.size(), 4))]; };
    std::vector<ValueId> reads{recent(), recent()};
    if (builder.last_weight() != kNone<ValueId> && below(10) == 0) {
      reads.push_back(builder.last_weight());
    }
    for (const ValueId read : reads) {
      std::erase(unread, read);
    }
    const Bytes output = 1 + below(20);
    const Bytes weight = below(100);
    unread.push_back(values.emplace_back(builder.op(reads, output, weight, below(5))));
    builder.last_step().flops = 1e8 * static_cast<double>(below(10));
  }
  return builder.finish(unread);
}

/// Runs a strategy, and verifies its placement.
inline Placed checked(const TaskGraph& graph, const Devices& devices, std::string_view strategy,
                      const StrategyOptions& options) {
  Placed placed = place(graph, devices, strategy, options);
  verify(graph, devices, placed.placement, cut_into_stages(graph, placed.placement),
         exact_memory(graph, devices, placed.placement).memory);
  return placed;
}

inline std::vector<int> operator_labels(const TaskGraph& graph, const Placement& placement) {
  std::vector<int> labels;
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].kind == TaskKind::kCompute) {
      labels.push_back(static_cast<int>(placement.device[id]));
    }
  }
  return labels;
}

}  // namespace cleave::test
