#include "cost/bounds/streaming.h"

#include <algorithm>
#include <map>

#include "cost/bounds/bounds.h"
#include "cost/fetch_timeline.h"

namespace cleave {
namespace {

constexpr std::size_t kStreamingCutSteps = 4'000'000;
/// On a larger problem, only the weights cost anything to send.
constexpr std::size_t kMostNodesWithTransfers = 20'000;

/// The nodes that need one copy of an offloaded weight, or a view of that copy.
struct WeightRead {
  WeightId weight{};
  Bytes bytes = kUnlimited;  ///< The least that any of them can do with.
  std::vector<NodeId> readers{};
};

std::vector<WeightRead> weight_reads(const Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  std::map<ValueId, WeightRead> reads;
  for (const Step& step : graph.steps) {
    const NodeId node = lowering.operator_node(step.task);
    const auto is_view = [&](ValueId id) { return graph.values[id].base != kNone<ValueId>; };
    // A view can be made anywhere.
    if (node == kNone<NodeId> || step.untaken || (!step.makes.empty() && std::ranges::all_of(step.makes, is_view))) {
      continue;
    }
    for (const Use& use : step.uses) {
      ValueId id = use.value;
      Bytes bytes = graph.values[id].bytes;
      while (graph.values[id].weight == kNone<WeightId> &&
             std::min(graph.values[id].base, graph.values[id].same_as) != kNone<ValueId>) {
        id = std::min(graph.values[id].base, graph.values[id].same_as);
        bytes = std::min(bytes, graph.values[id].bytes);
      }
      if (use.kind == Use::Kind::kRead && lowering.offloaded.contains(graph.values[id].weight)) {
        WeightRead& read = reads[id];
        read.weight = graph.values[id].weight;
        read.bytes = std::min({read.bytes, bytes, graph.weights[read.weight].bytes});
        read.readers.push_back(node);
      }
    }
  }
  std::vector<WeightRead> result;
  result.reserve(reads.size());
  for (auto& entry : reads) {
    result.push_back(std::move(entry.second));
  }
  return result;
}

/// The best link from the host to any of the targets, with all their links working at once.
LinkCost joint_link(const Lowering& lowering, const DeviceSet& targets) {
  LinkCost best{kLongestTime, kLongestTime};
  for (const DeviceId id : lowering.devices.ids()) {
    if (targets[index(id)]) {
      const LinkCost& own = lowering.problem.link_cost(lowering.devices.host(), id);
      best = {std::min(best.latency, own.latency), std::min(best.per_byte, own.per_byte)};
    }
  }
  const double ways = static_cast<double>(targets.count()) * sharers_of(lowering);
  return {best.latency / ways, best.per_byte / ways};
}

/// The lowering's problem as one sum of times, each weighted as `overlap` says.
Problem weighted_problem(const Lowering& lowering, const Costs& costs, const Overlap& overlap) {
  Problem problem = without_overlap(lowering.problem);
  const DeviceSet targets = streaming_targets(lowering);
  const bool is_throughput = problem.objective == Objective::kThroughput;
  problem.objective = Objective::kLatency;
  problem.times.clear();
  for (const DeviceId id : problem.devices.ids()) {
    const bool is_target = targets[index(id)];
    const double share = !is_throughput ? 1
                         : is_target    ? overlap.share / static_cast<double>(targets.count())
                                        : 1 - overlap.share;
    const IdVector<TaskId, Seconds> own = task_times(lowering.graph, lowering.devices, costs, id);
    IdVector<NodeId, Seconds>& column = problem.times.emplace_back();
    for (const NodeId node : problem.nodes.ids()) {
      const Seconds hidden = is_target ? (1 - overlap.work[node]) * own[lowering.task_of[node]] : 0;
      column.add(share * std::max(lowering.problem.time(node, id) - hidden, 0.0));
    }
    problem.devices[id].column = index(id);
    problem.devices[id].capacity = is_target ? problem.devices[id].capacity : kUnlimited;
    for (const DeviceId from : problem.devices.ids()) {
      LinkCost& link = problem.link_costs[(index(from) * problem.devices.size()) + index(id)];
      link = {share * link.latency, share * link.per_byte};
    }
  }
  for (Problem::Tensor& tensor : problem.tensors) {
    if (tensor.weight_copy > 0 || problem.nodes.size() > kMostNodesWithTransfers) {
      tensor = {.maker = tensor.maker, .count = 0};  // The readers of a weight's view pay for the weight instead.
    }
  }
  return problem;
}

/// Marks a node and all that follows from it through `next`.
IdVector<NodeId, bool> reached(const Rows<NodeId, NodeId>& next, NodeId start) {
  IdVector<NodeId, bool> seen(next.size(), false);
  seen[start] = true;
  for (std::vector<NodeId> pending{start}; !pending.empty();) {
    const NodeId node = pending.back();
    pending.pop_back();
    for (const NodeId each : next[node]) {
      if (!seen[each]) {
        seen[each] = true;
        pending.push_back(each);
      }
    }
  }
  return seen;
}

/// Counts the work up to `after`, the link from there to `until`, and the work from there on. Without `after`, the
/// link counts from the start of the call.
Overlap interval_overlap(const Problem& problem, NodeId after, NodeId until) {
  Overlap overlap = uniform_overlap(problem, 0, 0);
  overlap.after = after;
  const bool has_start = after != kNone<NodeId>;
  const IdVector<NodeId, bool> early = has_start ? reached(problem.before, after) : IdVector<NodeId, bool>();
  const IdVector<NodeId, bool> past_start = has_start ? reached(problem.after, after) : IdVector<NodeId, bool>();
  const IdVector<NodeId, bool> before_end = reached(problem.before, until);
  const IdVector<NodeId, bool> late = reached(problem.after, until);
  if (has_start && !past_start[until]) {
    return uniform_overlap(problem, 0, 0);
  }
  for (const NodeId node : problem.nodes.ids()) {
    overlap.work[node] = late[node] || (has_start && early[node]) ? 1 : 0;
    overlap.link[node] = before_end[node] && (!has_start || (past_start[node] && node != after)) ? 1 : 0;
  }
  return overlap;
}

/// The stretches of one method in which the link is likeliest to hold the devices up: from its start, and from a node.
std::vector<Overlap> likely_intervals(const Lowering& lowering, const DeviceSet& targets) {
  const Problem& problem = lowering.problem;
  const LinkCost link = joint_link(lowering, targets);
  IdVector<NodeId, Seconds> sending(problem.nodes.size());
  IdVector<NodeId, Bytes> weights(problem.nodes.size());
  for (const WeightRead& read : weight_reads(lowering)) {
    sending[read.readers.front()] += link.time(static_cast<double>(read.bytes));
    weights[read.readers.front()] += read.bytes;
  }
  struct Best {
    Seconds gain = -kForever;
    NodeId after = kNone<NodeId>;
    NodeId until{};
  };
  Best open;  // The best start so far, with the gain that its interval would have without any node.
  Best from_start;
  Best from_node;
  Seconds lag = 0;  // How far the link is behind the work.
  for (const NodeId node : problem.nodes.ids()) {
    const DeviceId host = lowering.devices.host();
    const Seconds on_host = problem.allows(node, host) ? problem.time(node, host) : kForever;
    const Seconds on_device = problem.time(node, problem.fastest(node));
    lag += std::min(sending[node], on_host);
    const bool is_top_level = lowering.graph.tasks[lowering.task_of[node]].parent == kNone<TaskId>;
    if (is_top_level && weights[node] > 0) {
      from_start = lag > from_start.gain ? Best{lag, kNone<NodeId>, node} : from_start;
      from_node = open.gain + lag > from_node.gain ? Best{open.gain + lag, open.after, node} : from_node;
    }
    lag -= on_device;
    const Seconds gain = (link.per_byte * static_cast<double>(problem.nodes[node].least.working + weights[node])) - lag;
    open = is_top_level && on_device > 0 && gain > open.gain ? Best{gain, node} : open;
  }
  std::vector<Overlap> overlaps;
  for (const Best& best : {from_start, from_node}) {
    if (best.gain > -kForever) {
      overlaps.push_back(interval_overlap(problem, best.after, best.until));
    }
  }
  return overlaps;
}

/// The most that can be resident on one device, in a plan that is quicker than `known`. Take two nodes that are too
/// slow on the host, and that share no weight. Each resident weight has to fit beside all that one of them needs.
Bytes most_resident(const Lowering& lowering, const DeviceSet& targets, Seconds known) {
  const Problem& problem = lowering.problem;
  const DeviceId host = lowering.devices.host();
  std::map<NodeId, std::map<WeightId, Bytes>> weights_of;
  for (const WeightRead& read : targets.count() == 1 ? weight_reads(lowering) : std::vector<WeightRead>()) {
    for (const NodeId node : read.readers) {
      if (!problem.allows(node, host) || problem.time(node, host) >= known) {
        weights_of[node][read.weight] = read.bytes;
      }
    }
  }
  std::vector<std::pair<Bytes, NodeId>> needs;
  for (const auto& [node, weights] : weights_of) {
    needs.emplace_back(problem.nodes[node].least.working, node);
    for (const auto& entry : weights) {
      needs.back().first += entry.second;
    }
  }
  std::ranges::sort(needs, std::greater{});
  const auto second = std::ranges::find_if(needs, [&](const std::pair<Bytes, NodeId>& need) {
    return std::ranges::none_of(weights_of.at(need.second), [&](const auto& entry) {
      return weights_of.at(needs.front().second).contains(entry.first);
    });
  });
  const DeviceId target = std::ranges::max(problem.devices.ids(), {}, [&](DeviceId id) { return targets[index(id)]; });
  const Bytes capacity = std::min(problem.devices[target].capacity, kUnlimited / 4);
  return second == needs.end() ? kUnlimited : (2 * capacity) - needs.front().first - second->first;
}

/// Only a method's entry and its exit have no operator.
bool has_one_method(const TaskGraph& graph) {
  return std::ranges::count_if(graph.top_level, [&](TaskId id) { return graph.tasks[id].op.empty(); }) <= 2;
}

}  // namespace

Overlap uniform_overlap(const Problem& problem, double work, double link) {
  return {IdVector<NodeId, double>(problem.nodes.size(), work), IdVector<NodeId, double>(problem.nodes.size(), link)};
}

DeviceSet streaming_targets(const Lowering& lowering) {
  return usable_devices(lowering.problem).reset(index(lowering.devices.host())) & lowering.devices.offered_set();
}

TwoSides streaming_sides(const Lowering& lowering, const Costs& costs, const Overlap& overlap,
                         Load Problem::Node::* which) {
  const DeviceSet targets = streaming_targets(lowering);
  const Problem problem = weighted_problem(lowering, costs, overlap);
  TwoSides sides(problem, targets, which, problem.capacities());
  const bool is_from_the_start = overlap.after == kNone<NodeId>;
  if (!is_from_the_start) {
    for (TwoSides::Item& item : sides.items) {
      item.load.working = 0;
    }
    sides.items[sides.item_of[overlap.after]].load.working = (problem.nodes[overlap.after].*which).working;
  }

  const LinkCost link = joint_link(lowering, targets);
  const double share = lowering.problem.objective == Objective::kThroughput ? overlap.share : 1;
  const std::vector<WeightRead> reads = weight_reads(lowering);
  std::map<WeightId, std::size_t> item_of;
  for (const WeightRead& read : reads) {
    TwoSides::Crossing crossing{sides.items.size(), {}, 0, kForever};
    for (const NodeId node : read.readers) {
      if (overlap.link[node] > 0) {
        const double count = overlap.link[node] * lowering.graph.tasks[lowering.task_of[node]].frequency;
        crossing.readers.push_back(sides.item_of[node]);
        crossing.enters = std::min(crossing.enters, share * count * link.time(static_cast<double>(read.bytes)));
      }
    }
    if (crossing.readers.empty()) {
      continue;
    }
    crossing.maker = item_of.try_emplace(read.weight, sides.items.size()).first->second;
    if (crossing.maker == sides.items.size()) {
      const bool may_be_resident =
          !is_from_the_start || lowering.graph.weights[read.weight].offload == Offload::kIfBest;
      sides.items.push_back({may_be_resident && read.bytes <= sides.largest_room ? 0 : kForever, 0});
    }
    sides.items[crossing.maker].load.size = std::max(sides.items[crossing.maker].load.size, read.bytes);
    for (const NodeId node : is_from_the_start ? std::span(read.readers) : std::span<const NodeId>()) {
      sides.copies.push_back({crossing.maker, sides.item_of[node], (problem.nodes[node].*which).working + read.bytes});
    }
    sides.crossings.push_back(std::move(crossing));
  }
  for (const WeightRead& read : reads) {  // The node's own weights are there too while it runs.
    if (!item_of.contains(read.weight) && std::ranges::count(read.readers, overlap.after) > 0) {
      Load& load = sides.items[sides.item_of[overlap.after]].load;
      load.working = std::max(load.working, (problem.nodes[overlap.after].*which).working + read.bytes);
    }
  }
  return sides;
}

Seconds streaming_bound(const Lowering& lowering, const Costs& costs, Seconds known) {
  const Problem& problem = lowering.problem;
  const DeviceSet targets = lowering.devices.host() == kNone<DeviceId> ? DeviceSet() : streaming_targets(lowering);
  if (targets.none()) {  // The work is a bound all the same, if memory is left out.
    Problem unlimited = problem;
    for (Problem::Processor& device : unlimited.devices) {
      device.capacity = kUnlimited;
    }
    return work_bound(unlimited, device_kinds(unlimited, unlimited.capacities()));
  }
  const bool is_large = problem.nodes.size() > kMostNodesWithTransfers;
  std::vector<Overlap> overlaps;
  if (problem.objective == Objective::kThroughput) {
    for (const double share : {1.0, 0.97, 0.9, 0.7, 0.5, 0.2}) {
      for (const double work : {0.0, 1.0}) {
        overlaps.emplace_back(uniform_overlap(problem, work, 1 - work)).share = share;
      }
    }
  } else {
    overlaps =
        has_one_method(lowering.graph) && !is_large ? likely_intervals(lowering, targets) : std::vector<Overlap>();
    for (const double work : {1.0, 0.0, 0.5}) {
      overlaps.push_back(uniform_overlap(problem, work, 1 - work));
    }
  }
  const std::size_t steps = is_large ? 0 : kStreamingCutSteps * 5 / overlaps.size();
  const Bytes resident = most_resident(lowering, targets, known);
  Seconds bound = 0;
  for (const Overlap& overlap : overlaps) {
    if (is_better(bound, known)) {
      TwoSides sides = streaming_sides(lowering, costs, overlap, &Problem::Node::least);
      sides.most_size = overlap.after == kNone<NodeId> ? resident : kUnlimited;
      bound = std::max(bound, cut_in_two(sides, known, steps).bound);
    }
  }
  return std::min(bound, known);
}

}  // namespace cleave
