#include "host_pool.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "cost/bounds/bounds.h"
#include "cost/evaluate.h"
#include "cost/staging.h"

namespace cleave::bench {
namespace {

constexpr std::size_t kPoolTrials = 10'000;
constexpr double kPoolHeat = 0.002;
constexpr std::size_t kPoolBoundSteps = 8'000'000;

/// Frees each accelerator in turn, and gives it the chain of the pool's nodes that gains most, if any does.
NodeLabels move_accelerators(const Workload& workload, NodeLabels best) {
  const Problem& problem = workload.problem;
  const auto host = static_cast<DeviceId>(workload.accelerators);
  const auto is_alone = [&](NodeId node) {
    return problem.nodes[node].group == kNone<GroupId> || problem.groups[problem.nodes[node].group].size() == 1;
  };
  Seconds least = pooled_latency(workload, best);
  for (const DeviceId device : IdRange(DeviceId{}, host)) {
    NodeLabels freed = best;
    std::ranges::replace(freed, device, host);
    for (const NodeId first : freed.ids()) {
      NodeLabels labels = freed;
      for (NodeId node = first; labels[node] == host && is_alone(node);) {
        labels[node] = device;
        if (const Seconds latency = pooled_latency(workload, labels); is_better(latency, least)) {
          least = latency;
          best = labels;
        }
        node = problem.after[node].size() == 1 ? problem.after[node].front() : node;
      }
    }
  }
  return best;
}

}  // namespace

Seconds pooled_latency(const Workload& workload, const NodeLabels& labels) {
  const Problem& problem = workload.problem;
  Solution solution;  // A stage for each accelerator, and one for each node on a host.
  for (std::size_t id = 0; id < workload.accelerators; ++id) {
    solution.device.add(static_cast<DeviceId>(id));
  }
  for (const DeviceId label : labels) {
    solution.stage.add(index(label) < workload.accelerators ? static_cast<StageId>(label) : solution.device.add(label));
  }
  IdVector<StageId, Seconds> busy(solution.device.size());
  IdVector<StageId, std::size_t> waiting(busy.size());
  DeviceBytes room = problem.capacities();
  for (const NodeId node : labels.ids()) {
    busy[solution.stage[node]] += problem.allows(node, labels[node]) ? problem.time(node, labels[node]) : kForever;
    room[labels[node]] -= problem.nodes[node].load.size;
    waiting[solution.stage[node]] += std::ranges::count_if(
        problem.before[node], [&](NodeId earlier) { return solution.stage[earlier] != solution.stage[node]; });
  }
  if (std::ranges::min(room) < 0) {
    return kForever;
  }
  for (const TensorId id : problem.tensors.ids()) {
    charge(problem, solution, id, std::identity(), [&](StageId stage, Seconds time) { busy[stage] += time; });
  }
  const Rows<StageId, NodeId> members = members_of(solution);
  IdVector<StageId, Seconds> start(busy.size());
  std::vector<StageId> ready;
  std::ranges::copy_if(busy.ids(), std::back_inserter(ready), [&](StageId stage) { return waiting[stage] == 0; });
  Seconds end = 0;
  for (std::size_t at = 0; at < ready.size(); ++at) {
    const StageId stage = ready[at];
    end = std::max(end, start[stage] + busy[stage]);
    for (const NodeId node : members[stage]) {
      for (const NodeId later : problem.after[node]) {
        if (const StageId next = solution.stage[later]; next != stage) {
          start[next] = std::max(start[next], start[stage] + busy[stage]);
          if (--waiting[next] == 0) {
            ready.push_back(next);
          }
        }
      }
    }
  }
  return ready.size() < busy.size() ? kForever : end;
}

NodeLabels anneal_with_pool(const Workload& workload, NodeLabels labels) {
  const Problem& problem = workload.problem;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same split each time.
  const auto neighbour = [&](NodeId node, bool is_later) {
    const std::span<const NodeId> others = is_later ? problem.after[node] : problem.before[node];
    return others.empty() ? node : others[random() % others.size()];
  };
  Seconds latency = pooled_latency(workload, labels);
  std::pair best{latency, labels};
  for (std::size_t trial = 0; trial < kPoolTrials;) {
    auto node = static_cast<NodeId>(random() % labels.size());
    const bool is_later = random() % 2 == 0;
    const DeviceId other = labels[neighbour(node, !is_later)];
    if (other == labels[node] && random() % 64 > 0) {
      continue;
    }
    const DeviceId to = random() % 4 == 0 ? static_cast<DeviceId>(problem.devices.size() - 1) : other;
    NodeLabels moved = labels;
    for (std::size_t left = 1 + (random() % 8); left > 0; --left, node = neighbour(node, is_later)) {
      const GroupId group = problem.nodes[node].group;
      for (const NodeId each : group == kNone<GroupId> ? std::span<const NodeId>(&node, 1) : problem.groups[group]) {
        moved[each] = to;
      }
    }
    const double heat = kPoolHeat * latency * (1 - (static_cast<double>(++trial) / kPoolTrials));
    const Seconds limit = latency - (heat * std::log(static_cast<double>(1 + (random() % 1000)) / 1000));
    if (const Seconds tried = pooled_latency(workload, moved); tried <= limit) {
      latency = tried;
      labels = std::move(moved);
      if (latency < best.first) {
        best = {latency, labels};
      }
    }
  }
  return move_accelerators(workload, best.second);
}

Seconds pooled_bound(const Workload& workload, Seconds known) {
  const Problem& problem = workload.problem;
  const DeviceKinds kinds = device_kinds(problem, problem.capacities());
  Seconds bound = 0;
  for (const std::vector<NodeId>& path : long_paths(problem, kinds)) {
    if (is_better(bound, known)) {
      bound = std::max(
          {bound, path_bound(problem, kinds, path), interval_bound(problem, kinds, path, known, kPoolBoundSteps)});
    }
  }
  return bound;
}

}  // namespace cleave::bench
