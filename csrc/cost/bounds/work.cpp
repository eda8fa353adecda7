#include <algorithm>
#include <cmath>

#include "cost/bounds/bounds.h"
#include "cost/bounds/knapsack.h"

namespace cleave {
namespace {

constexpr std::size_t kWeighingSteps = 4'000'000;

/// However the kinds of device are weighted, the busiest device's time is at least the weighted mean, to which each
/// node adds at least its least weighted time. Each round adjusts the weights to even out the kinds' loads.
Seconds spread_work(const Problem& problem, const DeviceKinds& kinds) {
  std::vector<double> weights;
  for (const std::vector<DeviceId>& kind : kinds) {
    double all = 0;
    double allowed = 0;
    for (const NodeId node : problem.nodes.ids()) {
      all += problem.time(node, kind.front());
      allowed += problem.allows(node, kind.front()) ? problem.time(node, kind.front()) : 0;
    }
    weights.push_back(all > 0 ? allowed / all / all : 0);
  }
  Seconds best = 0;
  const std::size_t rounds = std::clamp<std::size_t>(kWeighingSteps / (problem.nodes.size() * kinds.size()), 1, 30);
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<Seconds> loads(kinds.size());
    for (const NodeId node : problem.nodes.ids()) {
      std::pair<double, std::size_t> least{kForever, 0};
      for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        if (problem.allows(node, kinds[kind].front())) {
          least = std::min(least, {weights[kind] * problem.time(node, kinds[kind].front()), kind});
        }
      }
      loads[least.second] += problem.time(node, kinds[least.second].front());
    }
    double work = 0;
    double weight = 0;
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      work += weights[kind] * loads[kind];
      weight += weights[kind] * static_cast<double>(kinds[kind].size());
    }
    if (work <= 0) {
      break;
    }
    best = std::max(best, work / weight);
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      const double share = loads[kind] / static_cast<double>(kinds[kind].size()) / (work / weight);
      weights[kind] *= std::pow(std::clamp(share, 0.5, 2.0), 1 / (1.0 + static_cast<double>(round)));
    }
  }
  return best;
}

}  // namespace

Seconds work_bound(const Problem& problem, const DeviceKinds& kinds) {
  Seconds slowest = 0;
  for (const NodeId node : problem.nodes.ids()) {
    Seconds least = kForever;
    for (const std::vector<DeviceId>& kind : kinds) {
      const DeviceId device = kind.front();
      if (problem.allows(node, device) && problem.nodes[node].least.total() <= problem.devices[device].capacity) {
        least = std::min(least, problem.time(node, device));
      }
    }
    slowest = std::max(slowest, least);
  }
  if (slowest == kForever) {
    return slowest;
  }
  const bool runs_side_by_side = problem.objective == Objective::kLatency && problem.time_model == TimeModel::kDataflow;
  return runs_side_by_side || problem.nodes.size() == 0 ? slowest : std::max(slowest, spread_work(problem, kinds));
}

Seconds overflow_bound(const Problem& problem, const DeviceKinds& kinds) {
  double room = 0;
  for (const std::vector<DeviceId>& kind : kinds) {
    const Bytes capacity = problem.devices[kind.front()].capacity;
    room += capacity == kUnlimited ? 0 : static_cast<double>(capacity) * static_cast<double>(kind.size());
  }
  Seconds total = 0;
  std::vector<Item> choices;
  for (const NodeId node : problem.nodes.ids()) {
    Seconds limited = kForever;
    Seconds unlimited = kForever;
    for (const std::vector<DeviceId>& kind : kinds) {
      const DeviceId device = kind.front();
      if (!problem.allows(node, device)) {
        continue;
      }
      if (problem.devices[device].capacity == kUnlimited) {
        unlimited = std::min(unlimited, problem.time(node, device));
      } else {
        limited = std::min(limited, problem.time(node, device));
      }
    }
    const auto size = static_cast<double>(problem.nodes[node].least.size);
    if (unlimited == kForever) {
      total += limited;
      room -= size;
    } else {
      total += unlimited;
      choices.push_back({unlimited - limited, size});
    }
  }
  return total - fractional_knapsack(std::move(choices), std::max(room, 0.0));
}

}  // namespace cleave
