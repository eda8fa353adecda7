#include "cost/bounds/bounds.h"

#include <algorithm>

#include "cost/bounds/two_sides.h"

namespace cleave {
namespace {

constexpr std::size_t kIntervalSteps = 24'000'000;
constexpr std::size_t kCoverSteps = 120'000'000;
constexpr std::size_t kCutSteps = 30'000'000;
constexpr std::size_t kMostNodesToBound = 20'000;

bool is_too_large(const Problem& problem, const DeviceKinds& kinds) {
  DeviceSet unlimited;
  double room = 0;
  for (const std::vector<DeviceId>& kind : kinds) {
    const Bytes capacity = problem.devices[kind.front()].capacity;
    unlimited[index(kind.front())] = capacity == kUnlimited;
    room += capacity == kUnlimited ? 0 : static_cast<double>(capacity) * static_cast<double>(kind.size());
  }
  for (const Problem::Node& node : problem.nodes) {
    room -= (node.allowed & unlimited).any() ? 0 : static_cast<double>(node.least.size);
  }
  return room < 0;
}

}  // namespace

Seconds quick_bound(const Problem& problem) {
  const DeviceKinds kinds = device_kinds(problem, problem.capacities());
  Seconds bound = work_bound(problem, kinds);
  if (bound == kForever || is_too_large(problem, kinds)) {
    return kForever;
  }
  if (problem.objective == Objective::kLatency) {
    for (const std::vector<NodeId>& path : long_paths(problem, kinds)) {
      bound = std::max(bound, path_bound(problem, kinds, path));
    }
  }
  return problem.is_serial() ? std::max(bound, overflow_bound(problem, kinds)) : bound;
}

Seconds thorough_bound(const Problem& problem, Seconds known) {
  Seconds bound = 0;
  if (problem.nodes.size() == 0 || problem.nodes.size() > kMostNodesToBound) {
    return bound;
  }
  const DeviceBytes capacities = problem.capacities();
  const DeviceKinds kinds = device_kinds(problem, capacities);
  const auto raise = [&](bool applies, const auto& other) {
    if (applies && is_better(bound, known)) {
      bound = std::max(bound, other());
    }
  };
  const bool is_throughput = problem.objective == Objective::kThroughput;
  raise(is_throughput, [&] { return bottleneck_bound(problem, kinds, kCutSteps / 2); });
  raise(is_throughput, [&] { return cover_bound(problem, kinds, known, kCoverSteps); });
  const DeviceSet limited = devices_that_overflow(problem);
  raise(limited.any() && (is_throughput || problem.time_model == TimeModel::kStages),
        [&] { return cut_in_two({problem, limited, &Problem::Node::least, capacities}, known, kCutSteps).bound; });
  raise(problem.is_serial() && limited.none(), [&] { return hub_bound(problem, kinds, known, kCutSteps / 4); });
  if (!is_throughput && problem.time_model == TimeModel::kStages && problem.limits_stages()) {
    const std::vector<std::vector<NodeId>> paths = long_paths(problem, kinds);
    for (const std::vector<NodeId>& path : paths) {
      raise(true, [&] { return interval_bound(problem, kinds, path, known, kIntervalSteps / paths.size()); });
    }
  }
  return bound;
}

}  // namespace cleave
