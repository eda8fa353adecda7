#include <algorithm>
#include <ranges>

#include "cost/bounds/bounds.h"
#include "cost/bounds/min_cut.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// The least time for which `device` is busy if it runs `pivot`, and whatever else suits it. The minimum cut's source
/// side is what it runs, and `ceilings` of those nodes fall to that time.
Seconds cheapest_set_with(const Problem& problem, DeviceId device, NodeId pivot, IdVector<NodeId, Seconds>& ceilings,
                          std::size_t& steps) {
  const auto may_run = [&](NodeId node) {
    return problem.allows(node, device) && problem.nodes[node].least.total() <= problem.devices[device].capacity;
  };
  if (!may_run(pivot)) {
    return kForever;
  }
  MinCut network;
  network.clear();
  IdVector<NodeId, MinCut::Vertex> vertices;
  for (const NodeId node : problem.nodes.ids()) {
    const GroupId group = problem.nodes[node].group;
    const NodeId first = group == kNone<GroupId> ? node : problem.groups[group].front();
    vertices.add(first == node ? network.add_vertex() : vertices[first]);
    network.add_edge(vertices[node], MinCut::kSink, may_run(node) ? problem.time(node, device) : kForever);
  }
  network.add_edge(MinCut::kSource, vertices[pivot], kForever);
  const LinkCost link_cost = problem.cheapest_link(device);
  const MinCut::Vertex caller = device == problem.caller ? MinCut::kSource : MinCut::kSink;
  for (const TensorId id : problem.tensors.ids()) {
    const Problem::Tensor& tensor = problem.tensors[id];
    network.add_tensor(tensor.maker == kNone<NodeId> ? caller : vertices[tensor.maker],
                       problem.readers[id] | std::views::transform([&](NodeId node) { return vertices[node]; }),
                       tensor.time(link_cost), 0);
  }
  steps += 10 * (problem.nodes.size() + problem.tensors.size());
  const Seconds time = network.solve(steps);
  for (const NodeId node : problem.nodes.ids()) {
    if (network.is_with_source(vertices[node])) {
      ceilings[node] = std::min(ceilings[node], time);
    }
  }
  return time;
}

}  // namespace

Seconds bottleneck_bound(const Problem& problem, const DeviceKinds& kinds, std::size_t budget) {
  // A node's ceiling is the cost of some set with it, at first of itself alone. The highest is the most promising.
  IdVector<NodeId, Seconds> ceilings;
  for (const NodeId node : problem.nodes.ids()) {
    const DeviceId device = problem.fastest(node);
    const LinkCost link_cost = problem.cheapest_link(device);
    ceilings.add(problem.time(node, device));
    for (const TensorId id : problem.touched[node]) {
      ceilings[node] += problem.tensors[id].maker == node ? 0 : problem.tensors[id].time(link_cost);
    }
  }
  Seconds bound = 0;
  for (std::size_t steps = 0; steps < budget && ceilings.size() > 0 && is_better(bound, std::ranges::max(ceilings));) {
    check_interrupt();
    const auto pivot = static_cast<NodeId>(std::ranges::max_element(ceilings) - ceilings.begin());
    Seconds least = kForever;
    for (const std::vector<DeviceId>& kind : kinds) {
      least = std::min(least, cheapest_set_with(problem, kind.front(), pivot, ceilings, steps));
    }
    ceilings[pivot] = 0;
    bound = std::max(bound, least);
  }
  return bound;
}

}  // namespace cleave
