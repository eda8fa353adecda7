#include "cost/bounds/two_sides.h"

#include <algorithm>
#include <array>

#include "cost/bounds/bounds.h"

namespace cleave {
namespace {

/// What a second on each side adds to the value.
struct SideWeights {
  double kept;
  double elsewhere;
};

void add_items(const Problem& problem, const DeviceSet& chosen, Load Problem::Node::* which, const DeviceBytes& rooms,
               SideWeights weights, TwoSides& sides) {
  const bool caller_is_kept = chosen[index(problem.caller)];
  sides.items.push_back({caller_is_kept ? 0 : kForever, caller_is_kept ? kForever : 0});
  for (const NodeId node : problem.nodes.ids()) {
    const GroupId group = problem.nodes[node].group;
    if (group == kNone<GroupId> || problem.groups[group].front() == node) {
      sides.item_of.add(sides.items.size());
      sides.items.emplace_back();
    } else {
      sides.item_of.add(sides.item_of[problem.groups[group].front()]);
    }
    sides.items[sides.item_of[node]].load.add(problem.nodes[node].*which);
  }
  for (const NodeId node : problem.nodes.ids()) {
    TwoSides::Item& item = sides.items[sides.item_of[node]];
    TwoSides::Item least{kForever, kForever};
    for (const DeviceId id : problem.devices.ids()) {
      if (problem.allows(node, id) && item.load.total() <= rooms[id]) {
        Seconds& time = chosen[index(id)] ? least.kept : least.elsewhere;
        time = std::min(time, (chosen[index(id)] ? weights.kept : weights.elsewhere) * problem.time(node, id));
      }
    }
    item.kept += least.kept;
    item.elsewhere += least.elsewhere;
  }
}

void add_crossings(const Problem& problem, const DeviceSet& chosen, Load Problem::Node::* which, SideWeights weights,
                   TwoSides& sides) {
  LinkCost entering{kLongestTime, kLongestTime};
  LinkCost leaving = entering;
  for (const DeviceId from : problem.devices.ids()) {
    for (const DeviceId to : problem.devices.ids()) {
      if (chosen[index(from)] != chosen[index(to)]) {
        const LinkCost& link_cost = problem.link_cost(from, to);
        LinkCost& least = chosen[index(to)] ? entering : leaving;
        least = {std::min(least.latency, link_cost.latency), std::min(least.per_byte, link_cost.per_byte)};
      }
    }
  }
  for (const TensorId id : problem.tensors.ids()) {
    const Problem::Tensor& tensor = problem.tensors[id];
    TwoSides::Crossing crossing{.maker = tensor.maker == kNone<NodeId> ? 0 : sides.item_of[tensor.maker],
                                .readers = {},
                                .leaves = weights.elsewhere * tensor.time(leaving),
                                .enters = weights.kept * tensor.time(entering)};
    for (const NodeId reader : problem.readers[id]) {
      if (sides.item_of[reader] == crossing.maker) {
        continue;
      }
      crossing.readers.push_back(sides.item_of[reader]);
      if (tensor.weight_copy > 0) {
        sides.copies.push_back(
            {crossing.maker, sides.item_of[reader], (problem.nodes[reader].*which).working + tensor.weight_copy});
      }
    }
    if (!crossing.readers.empty()) {
      sides.crossings.push_back(std::move(crossing));
    }
  }
}

}  // namespace

TwoSides::TwoSides(const Problem& problem, const DeviceSet& chosen, Load Problem::Node::* which,
                   const DeviceBytes& rooms) {
  const auto others = static_cast<double>((usable_devices(problem) & ~chosen).count());
  const SideWeights weights = problem.is_serial() ? SideWeights{1, 1} : SideWeights{0, 1 / std::max(others, 1.0)};
  add_items(problem, chosen, which, rooms, weights, *this);
  add_crossings(problem, chosen, which, weights, *this);
  for (const DeviceId id : problem.devices.ids()) {
    if (chosen[index(id)]) {
      room += std::min(rooms[id], (kUnlimited / 2) - room);
      largest_room = std::max(largest_room, rooms[id]);
    }
  }
}

DeviceSet usable_devices(const Problem& problem) {
  DeviceSet usable;
  for (const Problem::Node& node : problem.nodes) {
    usable |= node.allowed;
  }
  return usable;
}

DeviceSet devices_that_overflow(const Problem& problem) {
  const DeviceSet usable = usable_devices(problem);
  DeviceSet limited;
  for (const DeviceId id : problem.devices.ids()) {
    limited[index(id)] = usable[index(id)] && problem.devices[id].capacity != kUnlimited;
  }
  return limited == usable ? DeviceSet() : limited;
}

Seconds hub_bound(const Problem& problem, const DeviceKinds& kinds, Seconds known, std::size_t steps) {
  const NodeId hub =
      std::ranges::max(problem.nodes.ids(), {}, [&](NodeId node) { return problem.touched[node].size(); });
  Seconds bound = known;
  for (const std::vector<DeviceId>& kind : kinds) {
    TwoSides sides(problem, DeviceSet().set(index(kind.front())), &Problem::Node::least, problem.capacities());
    sides.items[sides.item_of[hub]].elsewhere = kForever;
    bound = std::min(bound, cut_in_two(sides, bound, steps / kinds.size()).bound);
  }
  return bound;
}

}  // namespace cleave
