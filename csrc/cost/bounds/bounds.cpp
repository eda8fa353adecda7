#include "cost/bounds/bounds.h"

#include <algorithm>

namespace cleave {
namespace {

constexpr std::size_t kIntervalSteps = 24'000'000;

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
  if (problem.objective == Objective::kLatency && problem.time_model == TimeModel::kStages && problem.one_stage_each) {
    const DeviceKinds kinds = device_kinds(problem, problem.capacities());
    const std::vector<std::vector<NodeId>> paths = long_paths(problem, kinds);
    for (std::size_t i = 0; i < paths.size() && is_better(bound, known); ++i) {
      bound = std::max(bound, interval_bound(problem, kinds, paths[i], known, kIntervalSteps / paths.size()));
    }
  }
  return bound;
}

}  // namespace cleave
