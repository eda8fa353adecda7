#include "cost/problem.h"

#include <algorithm>
#include <unordered_set>

namespace cleave {
namespace {

bool linked_alike(const Problem& problem, DeviceId a, DeviceId b) {
  for (const DeviceId other : problem.devices.ids()) {
    if (other != a && other != b &&
        (problem.link_cost(a, other) != problem.link_cost(b, other) ||
         problem.link_cost(other, a) != problem.link_cost(other, b))) {
      return false;
    }
  }
  return problem.link_cost(a, b) == problem.link_cost(b, a);
}

}  // namespace

void Problem::connect(const std::vector<std::pair<NodeId, NodeId>>& order) {
  before = {nodes.size(), [&](const auto& add) {
              for (const TensorId tensor : tensors.ids()) {
                for (const NodeId reader : readers[tensor]) {
                  if (tensors[tensor].maker < reader) {
                    add(reader, tensors[tensor].maker);
                  }
                }
              }
              for (const auto& [first, second] : order) {
                add(second, first);
              }
            }};
  before.sort_unique();
  after = {nodes.size(), [&](const auto& add) {
             for (const NodeId node : nodes.ids()) {
               for (const NodeId earlier : before[node]) {
                 add(earlier, node);
               }
             }
           }};
  touched = {nodes.size(), [&](const auto& add) {
               for (const TensorId tensor : tensors.ids()) {
                 if (tensors[tensor].maker != kNone<NodeId>) {
                   add(tensors[tensor].maker, tensor);
                 }
                 for (const NodeId reader : readers[tensor]) {
                   add(reader, tensor);
                 }
               }
             }};
  touched.sort_unique();
  std::size_t count = 0;
  for (const Node& node : nodes) {
    if (node.group != kNone<GroupId>) {
      count = std::max(count, index(node.group) + 1);
    }
  }
  groups = {count, [&](const auto& add) {
              for (const NodeId node : nodes.ids()) {
                if (nodes[node].group != kNone<GroupId>) {
                  add(nodes[node].group, node);
                }
              }
            }};
}

DeviceBytes Problem::capacities() const {
  DeviceBytes result;
  for (const Processor& device : devices) {
    result.add(device.capacity);
  }
  return result;
}

bool Problem::is_serial() const {
  return objective == Objective::kLatency && time_model == TimeModel::kStages &&
         std::ranges::all_of(devices, &Processor::blocking);
}

bool Problem::limits_stages() const {
  return std::ranges::any_of(devices, &Processor::one_stage);
}

DeviceId Problem::fastest(NodeId node) const {
  DeviceId best = kNone<DeviceId>;
  for (const DeviceId id : devices.ids()) {
    if (allows(node, id) && (best == kNone<DeviceId> || time(node, id) < time(node, best))) {
      best = id;
    }
  }
  return best;
}

LinkCost Problem::cheapest_link(DeviceId to) const {
  if (devices.size() == 1) {
    return {};
  }
  LinkCost least{kForever, kForever};
  for (const DeviceId from : devices.ids()) {
    if (from != to) {
      least = {std::min(least.latency, link_cost(from, to).latency),
               std::min(least.per_byte, link_cost(from, to).per_byte)};
    }
  }
  return least;
}

Problem without_overlap(Problem problem) {
  problem.time_model = TimeModel::kStages;
  for (Problem::Processor& device : problem.devices) {
    device.blocking = true;
  }
  return problem;
}

NodeLabels Solution::labels() const {
  NodeLabels result(stage.size());
  for (const NodeId node : stage.ids()) {
    result[node] = device_of(node);
  }
  return result;
}

DeviceKinds device_kinds(const Problem& problem, const DeviceBytes& room) {
  std::unordered_set<DeviceSet> sets;
  DeviceSet last;
  DeviceSet usable;
  for (const Problem::Node& node : problem.nodes) {
    if (node.allowed != last) {
      last = node.allowed;
      sets.insert(last);
      usable |= last;
    }
  }
  const bool caller_matters =
      std::ranges::any_of(problem.tensors, [](const Problem::Tensor& each) { return each.maker == kNone<NodeId>; });
  const auto alike = [&](DeviceId a, DeviceId b) {
    return problem.devices[a] == problem.devices[b] && room[a] == room[b] && linked_alike(problem, a, b) &&
           !(caller_matters && (a == problem.caller || b == problem.caller)) &&
           std::ranges::all_of(sets, [&](const DeviceSet& set) { return set[index(a)] == set[index(b)]; });
  };
  DeviceKinds kinds;
  for (const DeviceId id : problem.devices.ids()) {
    if (usable[index(id)]) {
      const auto found = std::ranges::find_if(kinds, [&](const auto& kind) { return alike(kind.front(), id); });
      if (found == kinds.end()) {
        kinds.push_back({id});
      } else {
        found->push_back(id);
      }
    }
  }
  return kinds;
}

}  // namespace cleave
