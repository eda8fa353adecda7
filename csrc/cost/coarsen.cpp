#include "cost/coarsen.h"

#include <algorithm>
#include <queue>
#include <ranges>

#include "support/disjoint_sets.h"

namespace cleave {
namespace {

/// For each node, the node that represents its cluster.
using Leaders = IdVector<NodeId, NodeId>;

/// Numbers clusters that form no cycle, as near to the order of their nodes as the edges allow.
Clusters in_topological_order(const Problem& problem, const Leaders& leader) {
  const Rows<NodeId, NodeId> members(leader.size(), [&](const auto& add) {
    for (const NodeId node : leader.ids()) {
      add(leader[node], node);
    }
  });
  IdVector<NodeId, std::size_t> waiting(leader.size());
  for (const NodeId node : leader.ids()) {
    waiting[leader[node]] +=
        std::ranges::count_if(problem.before[node], [&](NodeId earlier) { return leader[earlier] != leader[node]; });
  }
  std::priority_queue<NodeId, std::vector<NodeId>, std::greater<>> ready;
  for (const NodeId node : leader.ids()) {
    if (leader[node] == node && waiting[node] == 0) {
      ready.push(node);
    }
  }
  Clusters cluster(leader.size());
  for (std::uint32_t count = 0; !ready.empty(); ++count) {
    const NodeId head = ready.top();
    ready.pop();
    for (const NodeId node : members[head]) {
      cluster[node] = NodeId{count};
      for (const NodeId later : problem.after[node]) {
        if (leader[later] != head && --waiting[leader[later]] == 0) {
          ready.push(leader[later]);
        }
      }
    }
  }
  return cluster;
}

/// The strongly connected components of the graph in which `ring` adds one edge from each node, by Kosaraju's rule.
Leaders components(const Problem& problem, const IdVector<NodeId, NodeId>& ring) {
  std::vector<NodeId> finished;
  IdVector<NodeId, bool> seen(ring.size(), false);
  std::vector<std::pair<NodeId, std::size_t>> stack;
  for (const NodeId root : ring.ids()) {
    if (!seen[root]) {
      seen[root] = true;
      stack.emplace_back(root, 0);
    }
    while (!stack.empty()) {
      const NodeId node = stack.back().first;
      const std::size_t edge = stack.back().second++;
      const std::span<const NodeId> later = problem.after[node];
      if (edge > later.size()) {
        finished.push_back(node);
        stack.pop_back();
      } else if (const NodeId next = edge < later.size() ? later[edge] : ring[node]; !seen[next]) {
        seen[next] = true;
        stack.emplace_back(next, 0);
      }
    }
  }
  Leaders leader(ring.size(), kNone<NodeId>);
  std::vector<NodeId> open;
  for (const NodeId root : std::views::reverse(finished)) {
    for (open.push_back(root); !open.empty();) {
      const NodeId node = open.back();
      open.pop_back();
      if (leader[node] == kNone<NodeId>) {
        leader[node] = root;
        open.insert(open.end(), problem.before[node].begin(), problem.before[node].end());
        open.push_back(ring[node]);  // A ring reaches the same nodes in either direction.
      }
    }
  }
  return leader;
}

void part_the_homeless(const Problem& problem, Leaders& leader) {
  IdVector<NodeId, DeviceSet> allowed(leader.size(), DeviceSet().set());
  IdVector<NodeId, Load> load(leader.size());
  for (const NodeId node : leader.ids()) {
    allowed[leader[node]] &= problem.nodes[node].allowed;
    load[leader[node]].add(problem.nodes[node].load);
  }
  for (const NodeId node : leader.ids()) {
    bool has_home = false;
    for (const DeviceId id : problem.devices.ids()) {
      has_home |= allowed[leader[node]][index(id)] && load[leader[node]].total() <= problem.devices[id].capacity;
    }
    if (!has_home) {
      leader[node] = node;
    }
  }
}

void carry_groups(const Problem& problem, const Clusters& cluster, Problem& result) {
  DisjointSets sets(result.nodes.size());
  for (const GroupId group : problem.groups.ids()) {
    for (const NodeId node : problem.groups[group]) {
      sets.join(index(cluster[problem.groups[group].front()]), index(cluster[node]));
    }
  }
  std::uint32_t count = 0;
  for (const NodeId node : result.nodes.ids()) {
    if (const auto first = static_cast<NodeId>(sets.find(index(node))); first != node) {
      GroupId& group = result.nodes[first].group;
      if (group == kNone<GroupId>) {
        group = GroupId{count++};
      }
      result.nodes[node].group = group;
    }
  }
}

void carry_tensors(const Problem& problem, const Clusters& cluster, Problem& result) {
  std::vector<NodeId> readers;
  for (const TensorId id : problem.tensors.ids()) {
    Problem::Tensor tensor = problem.tensors[id];
    if (tensor.maker != kNone<NodeId>) {
      tensor.maker = cluster[tensor.maker];
    }
    readers.clear();
    for (const NodeId reader : problem.readers[id]) {
      if (cluster[reader] != tensor.maker) {
        readers.push_back(cluster[reader]);
      }
    }
    if (tensor.held_per_reader == 0) {
      std::ranges::sort(readers);
      readers.erase(std::unique(readers.begin(), readers.end()), readers.end());
    }
    if (!readers.empty()) {
      result.tensors.add(tensor);
      result.readers.add_row(readers);
    }
  }
}

}  // namespace

Solution Coarsening::expand(const Solution& solution) const {
  Solution result{IdVector<NodeId, StageId>(cluster.size()), solution.device};
  for (const NodeId node : cluster.ids()) {
    result.stage[node] = solution.stage[cluster[node]];
  }
  return result;
}

std::optional<Solution> Coarsening::shrink(const Solution& solution) const {
  Solution result{IdVector<NodeId, StageId>(problem.nodes.size(), kNone<StageId>), solution.device};
  for (const NodeId node : cluster.ids()) {
    StageId& stage = result.stage[cluster[node]];
    if (stage != kNone<StageId> && stage != solution.stage[node]) {
      return std::nullopt;
    }
    stage = solution.stage[node];
  }
  return result;
}

Coarsening coarsen(const Problem& problem, Clusters cluster) {
  const std::size_t count = cluster.size() == 0 ? 0 : index(*std::ranges::max_element(cluster)) + 1;
  Problem result;
  result.objective = problem.objective;
  result.time_model = problem.time_model;
  result.caller = problem.caller;
  result.devices = problem.devices;
  result.link_costs = problem.link_costs;
  result.nodes = IdVector<NodeId, Problem::Node>(count, {.allowed = DeviceSet().set()});
  result.times.assign(problem.times.size(), IdVector<NodeId, Seconds>(count));
  std::vector<std::pair<NodeId, NodeId>> order;
  for (const NodeId id : problem.nodes.ids()) {
    Problem::Node& node = result.nodes[cluster[id]];
    node.load.add(problem.nodes[id].load);
    node.least.add(problem.nodes[id].least);
    node.allowed &= problem.nodes[id].allowed;
    for (std::size_t column = 0; column < problem.times.size(); ++column) {
      result.times[column][cluster[id]] += problem.times[column][id];
    }
    for (const NodeId earlier : problem.before[id]) {
      if (cluster[earlier] != cluster[id]) {
        order.emplace_back(cluster[earlier], cluster[id]);
      }
    }
  }
  carry_groups(problem, cluster, result);
  carry_tensors(problem, cluster, result);
  result.connect(order);
  return {std::move(result), std::move(cluster)};
}

Coarsening coarsen_groups(const Problem& problem, std::size_t span) {
  IdVector<NodeId, NodeId> ring;
  for (const NodeId node : problem.nodes.ids()) {
    ring.add(node);
  }
  for (const GroupId group : problem.groups.ids()) {
    const std::span<const NodeId> members = problem.groups[group];
    for (std::size_t i = 0; i < members.size() && index(members.back()) - index(members.front()) <= span; ++i) {
      ring[members[i]] = members[(i + 1) % members.size()];
    }
  }
  Leaders leader = components(problem, ring);
  part_the_homeless(problem, leader);
  return coarsen(problem, in_topological_order(problem, leader));
}

Coarsening coarsen_leaves(const Coarsening& groups, Bytes size) {
  const Problem& problem = groups.problem;
  Leaders leader;
  IdVector<NodeId, std::size_t> degree;
  IdVector<NodeId, Bytes> carried;
  std::vector<NodeId> open;
  for (const NodeId node : problem.nodes.ids()) {
    leader.add(node);
    degree.add(problem.before[node].size() + problem.after[node].size());
    carried.add(problem.nodes[node].load.size);
    open.push_back(node);
  }
  std::vector<NodeId> joined;
  while (!open.empty()) {
    const NodeId node = open.back();
    open.pop_back();
    if (leader[node] != node || degree[node] != 1 || carried[node] > size ||
        problem.nodes[node].group != kNone<GroupId> ||
        std::ranges::any_of(problem.times, [&](const auto& column) { return column[node] > 0; })) {
      continue;
    }
    NodeId host = node;
    for (const auto* side : {&problem.before, &problem.after}) {
      for (const NodeId other : (*side)[node]) {
        if (leader[other] == other) {
          host = other;
        }
      }
    }
    if ((problem.nodes[host].allowed & ~problem.nodes[node].allowed).none()) {
      leader[node] = host;
      carried[host] += carried[node];
      --degree[host];
      joined.push_back(node);
      open.push_back(host);
    }
  }
  for (const NodeId node : std::views::reverse(joined)) {
    leader[node] = leader[leader[node]];
  }

  Coarsening result = coarsen(problem, in_topological_order(problem, leader));
  for (const NodeId node : joined) {
    result.problem.nodes[result.cluster[node]].least = problem.nodes[leader[node]].least;
  }
  Clusters whole = groups.cluster;
  for (NodeId& cluster : whole) {
    cluster = result.cluster[cluster];
  }
  result.cluster = std::move(whole);
  return result;
}

}  // namespace cleave
