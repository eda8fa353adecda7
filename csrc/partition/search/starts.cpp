#include "partition/search/starts.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "cost/bounds/two_sides.h"
#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/search/search.h"

namespace cleave {
namespace {

/// For each node, the earlier node whose weight it should go to, or kNone.
IdVector<NodeId, NodeId> weight_holders(const Problem& problem) {
  IdVector<NodeId, NodeId> holders(problem.nodes.size(), kNone<NodeId>);
  for (const NodeId node : problem.nodes.ids()) {
    double own = 0;
    std::pair<double, NodeId> largest{0, kNone<NodeId>};
    for (const TensorId id : problem.touched[node]) {
      const Problem::Tensor& tensor = problem.tensors[id];
      if (tensor.weight_copy == 0) {
        own += tensor.bytes;
      } else if (tensor.maker < node) {
        largest = std::max(largest, {tensor.bytes, tensor.maker});
      }
    }
    if (largest.first > own && problem.nodes[largest.second].allowed == problem.nodes[node].allowed) {
      holders[node] = std::min(holders[largest.second], largest.second);
    }
  }
  return holders;
}

DeviceBytes scaled(DeviceBytes room, double factor) {
  for (Bytes& each : room) {
    each = each == kUnlimited ? each : static_cast<Bytes>(std::min(factor * static_cast<double>(each), 1e18));
  }
  return room;
}

}  // namespace

std::vector<Solution> slice_with_ties(const Problem& problem, const DeviceBytes& room, std::size_t steps) {
  const IdVector<NodeId, NodeId> holders = weight_holders(problem);
  if (problem.limits_stages() || std::ranges::all_of(holders, [](NodeId each) { return each == kNone<NodeId>; })) {
    return {};
  }
  // The slicer charges a node where it stands in the order, so its time and memory go to the holder.
  Problem tied = problem;
  for (const NodeId node : problem.nodes.ids()) {
    if (const NodeId holder = holders[node]; holder != kNone<NodeId>) {
      tied.nodes[holder].load.add(std::exchange(tied.nodes[node].load, {}));
      for (IdVector<NodeId, Seconds>& column : tied.times) {
        column[holder] += std::exchange(column[node], 0);
      }
      for (const TensorId id : problem.touched[node]) {
        if (problem.tensors[id].weight_copy > 0) {
          tied.tensors[id] = {.maker = problem.tensors[id].maker, .count = 0};
        }
      }
    }
  }
  std::vector<Solution> found = slice_orders(tied, room, steps);
  for (Solution& solution : found) {
    NodeLabels labels = solution.labels();
    for (const NodeId node : problem.nodes.ids()) {
      if (const GroupId group = problem.nodes[node].group; holders[node] != kNone<NodeId>) {
        for (const NodeId each : group == kNone<GroupId> ? std::span(&node, 1) : problem.groups[group]) {
          labels[each] = labels[holders[node]];
        }
      }
    }
    solution = stages_along(run_order(solution), labels);
  }
  return found;
}

std::vector<Solution> slice_beside_overflow(const Problem& problem, const DeviceBytes& room, std::size_t steps) {
  const DeviceSet limited = devices_that_overflow(problem);
  if (limited.none() || problem.limits_stages()) {
    return {};
  }
  const Problem serial = without_overlap(problem);
  // The cut takes several devices as one, and cannot see the room that they lose apart, so it may need less.
  for (const double share : {1.0, 0.95, 0.85, 0.7}) {
    const DeviceBytes less = scaled(room, share);
    const TwoSidedCut cut = cut_in_two({serial, limited, &Problem::Node::load, less}, kForever, steps);
    if (cut.kept.size() == 0) {
      break;
    }
    Problem divided = problem;
    for (const NodeId node : problem.nodes.ids()) {
      divided.nodes[node].allowed &= cut.kept[node] ? limited : ~limited;
    }
    if (std::vector<Solution> found = slice_orders(divided, room, 0); !found.empty()) {
      return found;
    }
  }
  return {};
}

std::vector<Solution> nearly_fitting(const Problem& problem, const TrueMemory& memory, std::size_t most_stretches) {
  constexpr std::array kStretches{1.0, 1.02, 1.06, 1.15, 1.4, 1e6};
  const DeviceBytes capacities = problem.capacities();
  std::vector<std::pair<Bytes, Solution>> found;
  for (const double stretch : kStretches | std::views::take(std::min(most_stretches, kStretches.size()))) {
    for (const auto slicer : {slice_orders, slice_with_ties}) {
      for (Solution& solution : slicer(problem, scaled(capacities, stretch), 0)) {
        const DeviceBytes used = memory.of(solution);
        Bytes excess = 0;
        for (const DeviceId id : used.ids()) {
          excess += std::max<Bytes>(used[id] - capacities[id], 0);
        }
        if (obeys_rules(problem, solution) && std::ranges::count(found, std::pair(excess, solution)) == 0) {
          found.emplace_back(excess, std::move(solution));
        }
      }
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<Bytes, Solution>::first);
  const auto solutions = std::views::values(found);
  return {solutions.begin(), solutions.end()};
}

}  // namespace cleave
