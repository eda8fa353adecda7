// Chooses the nodes that run off the host, and deals them out to the devices.

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "cost/bounds/streaming.h"
#include "partition/stream/stream.h"

namespace cleave {
namespace {

constexpr std::size_t kMostNodesToCut = 20'000;
constexpr std::size_t kLabellingSteps = 1'500'000;
/// A slice may end this much of its size early or late, where less has to be sent.
constexpr double kSliceLeeway = 0.2;

using Kept = IdVector<NodeId, bool>;

/// Deals nodes out to several devices in slices. Each gets what it can hold, and an equal share of the other weights.
/// In several rounds of slices, the devices' links work at the same time.
class Dealer {
 public:
  explicit Dealer(const Lowering& lowering)
      : lowering_(lowering),
        problem_(lowering.problem),
        reads_(problem_.nodes.size()),
        crossing_(problem_.nodes.size() + 1) {
    for (const Step& step : lowering.graph.steps) {
      const NodeId node = lowering.operator_node(step.task);
      for (const Use& use : step.uses) {
        const WeightId weight = lowering.graph.values[lowering.graph.owner_of(use.value)].weight;
        if (node != kNone<NodeId> && use.kind == Use::Kind::kRead && lowering.offloaded.contains(weight) &&
            std::ranges::count(reads_[node], weight) == 0) {
          reads_[node].push_back(weight);
        }
      }
    }
    for (const TensorId id : problem_.tensors.ids()) {
      if (const Problem::Tensor& tensor = problem_.tensors[id]; tensor.maker < problem_.readers[id].back()) {
        crossing_[index(tensor.maker) + 1] += tensor.bytes;
        crossing_[index(problem_.readers[id].back()) + 1] -= tensor.bytes;
      }
    }
    std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
  }

  [[nodiscard]] NodeLabels deal(const Kept& kept, const std::vector<DeviceId>& devices, std::size_t rounds) const {
    const std::map<NodeId, DeviceId> slices = slice(kept, devices, rounds);
    NodeLabels labels(problem_.nodes.size());
    std::map<WeightId, DeviceId> dealt;
    DeviceId current = devices.front();
    for (const NodeId node : problem_.nodes.ids()) {
      current = slices.contains(node) ? slices.at(node) : current;
      DeviceId own = current;
      for (const WeightId weight : kept[node] ? std::span(reads_[node]) : std::span<const WeightId>()) {
        own = dealt.try_emplace(weight, own).first->second;  // A later method, or a tied head, follows its weights.
      }
      current = own;
      const GroupId group = problem_.nodes[node].group;
      const bool follows = group != kNone<GroupId> && problem_.groups[group].front() != node;
      labels[node] = follows ? labels[problem_.groups[group].front()] : kept[node] ? own : lowering_.devices.host();
      if (!lowering_.has_operators(node) && node != NodeId{}) {
        labels[node] = labels[static_cast<NodeId>(index(node) - 1)];
      }
      labels[node] = problem_.allows(node, labels[node]) && (follows || !kept[node] || holds(labels[node], node))
                         ? labels[node]
                         : roomiest(node);
    }
    return labels;
  }

 private:
  [[nodiscard]] Bytes weights_of(NodeId node) const {
    Bytes bytes = problem_.nodes[node].load.size;
    for (const WeightId weight : reads_[node]) {
      bytes += lowering_.graph.weights[weight].bytes;
    }
    return bytes;
  }

  [[nodiscard]] bool holds(DeviceId device, NodeId node) const {
    return weights_of(node) + problem_.nodes[node].least.working <= problem_.devices[device].capacity;
  }

  /// The largest device that may run a node. The host comes last.
  [[nodiscard]] DeviceId roomiest(NodeId node) const {
    return std::ranges::max(problem_.devices.ids(), {}, [&](DeviceId id) {
      return std::tuple(problem_.allows(node, id), id != lowering_.devices.host(), problem_.devices[id].capacity);
    });
  }

  /// The first node of each slice, with its device.
  [[nodiscard]] std::map<NodeId, DeviceId> slice(const Kept& kept, const std::vector<DeviceId>& devices,
                                                 std::size_t rounds) const {
    std::vector<std::pair<double, NodeId>> starts;  // Each node with new weights, and the bytes of those before it.
    std::set<WeightId> seen;
    double total = 0;
    for (const NodeId node : problem_.nodes.ids()) {
      Bytes bytes = problem_.nodes[node].least.size;
      for (const WeightId weight : reads_[node]) {
        bytes += kept[node] && seen.insert(weight).second ? lowering_.graph.weights[weight].bytes : 0;
      }
      if (kept[node] && bytes > 0) {
        starts.emplace_back(total, node);
        total += static_cast<double>(bytes);
      }
    }
    const auto room_of = [&](DeviceId id) {
      return std::min(static_cast<double>(problem_.devices[id].capacity), total);
    };
    double room = 0;
    for (const DeviceId id : devices) {
      room += room_of(id);
    }
    const double streamed = std::max(total - room, 0.0) / static_cast<double>(devices.size());
    std::map<NodeId, DeviceId> slices;
    double end = 0;
    for (std::size_t number = 0; total > 0 && number + 1 < rounds * devices.size(); ++number) {
      const double size = (room_of(devices[number % devices.size()]) + streamed) * total / std::max(total, room) /
                          static_cast<double>(rounds);
      end += size;
      const auto cost = [&](const std::pair<double, NodeId>& start) {
        const double miss = std::abs(start.first - end);
        return std::tuple(std::max(miss, kSliceLeeway * size), crossing_[index(start.second)], miss);
      };
      slices[std::ranges::min(starts, {}, cost).second] = devices[(number + 1) % devices.size()];
    }
    return slices;
  }

  const Lowering& lowering_;
  const Problem& problem_;
  IdVector<NodeId, std::vector<WeightId>> reads_;  ///< The offloaded weights that each node reads, or views of them.
  std::vector<double> crossing_;                   ///< The bytes that a cut just before each node would send.
};

/// The nodes to keep off the host: all that may be, and those of the cheapest cuts for three guesses at the overlap.
std::vector<Kept> sides_to_try(const Lowering& lowering, const Costs& costs, bool may_compute_on_host) {
  const Problem& problem = lowering.problem;
  const DeviceSet targets = streaming_targets(lowering);
  std::vector<Kept> sides(1);
  for (const Problem::Node& node : problem.nodes) {
    sides[0].add((node.allowed & targets).any());
  }
  if (!may_compute_on_host || targets.none() || problem.nodes.size() > kMostNodesToCut) {
    return sides;
  }
  constexpr double kHidden = 0.1;
  constexpr Seconds kTieBreak = 1e-12;
  for (const auto& [work, link] : std::array<std::pair<double, double>, 3>{{{1, 1}, {kHidden, 1}, {1, kHidden}}}) {
    Overlap overlap = uniform_overlap(problem, work, link);
    overlap.share = 0.5;
    TwoSides two = streaming_sides(lowering, costs, overlap, &Problem::Node::load);
    for (const NodeId node : problem.nodes.ids()) {  // A view that costs nothing on either side stays with the devices.
      two.items[two.item_of[node]].elsewhere += kTieBreak;
    }
    const Kept kept = cut_in_two(two, kForever, kLabellingSteps).kept;
    if (kept.size() > 0 && std::ranges::find(sides, kept) == sides.end()) {
      sides.push_back(kept);
    }
  }
  return sides;
}

}  // namespace

std::vector<NodeLabels> streaming_labels(const Lowering& lowering, const Costs& costs, bool may_compute_on_host) {
  const DeviceSet targets = streaming_targets(lowering);
  std::vector<DeviceId> devices;
  std::ranges::copy_if(lowering.devices.ids(), std::back_inserter(devices),
                       [&](DeviceId id) { return targets[index(id)]; });
  const Dealer dealer(lowering);
  std::vector<NodeLabels> all;
  const auto add = [&](NodeLabels labels) {
    if (std::ranges::find(all, labels) == all.end()) {
      all.push_back(std::move(labels));
    }
  };
  const bool takes_turns = devices.size() > 1 && !lowering.problem.limits_stages() &&
                           lowering.problem.objective == Objective::kLatency &&
                           lowering.problem.nodes.size() <= kMostNodesToCut;
  for (const Kept& kept : sides_to_try(lowering, costs, may_compute_on_host)) {
    add(dealer.deal(kept, devices.empty() ? std::vector{lowering.devices.host()} : devices, 1));
    for (const std::size_t rounds :
         takes_turns ? std::vector<std::size_t>{2, 3, 6, 12, 24} : std::vector<std::size_t>()) {
      add(dealer.deal(kept, devices, rounds));
    }
    for (const std::vector<DeviceId>& kind :
         takes_turns ? device_kinds(lowering.problem, lowering.problem.capacities()) : DeviceKinds()) {
      if (targets[index(kind.front())]) {
        add(dealer.deal(kept, {kind.front()}, 1));
      }
    }
  }
  return all;
}

}  // namespace cleave
