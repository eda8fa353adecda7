#include "cost/staging.h"

#include <algorithm>
#include <queue>

namespace cleave {

Rows<StageId, NodeId> members_of(const Solution& solution) {
  return {solution.device.size(), [&](const auto& add) {
            for (const NodeId node : solution.stage.ids()) {
              if (solution.stage[node] != kNone<StageId>) {
                add(solution.stage[node], node);
              }
            }
          }};
}

std::vector<NodeId> run_order(const Solution& solution) {
  const Rows<StageId, NodeId> members = members_of(solution);
  std::vector<NodeId> order;
  order.reserve(members.total());
  for (const StageId stage : members.ids()) {
    order.insert(order.end(), members[stage].begin(), members[stage].end());
  }
  return order;
}

Solution stages_along(const std::vector<NodeId>& order, const NodeLabels& labels) {
  Solution solution{IdVector<NodeId, StageId>(labels.size()), {}};
  StageId open = kNone<StageId>;
  for (const NodeId node : order) {
    if (open == kNone<StageId> || solution.device[open] != labels[node]) {
      open = solution.device.add(labels[node]);
    }
    solution.stage[node] = open;
  }
  return solution;
}

Solution stages_for(const Problem& problem, const NodeLabels& labels) {
  struct Queue {
    std::vector<NodeId> ready;
    NodeId first = kNone<NodeId>;
    std::size_t foreign = 0;  // Edges into its nodes from nodes of other devices that have not run.

    void push(NodeId node) {
      ready.push_back(node);
      first = std::min(first, node);
    }
  };
  std::size_t count = 1;
  for (const DeviceId label : labels) {
    if (label != kNone<DeviceId>) {
      count = std::max(count, index(label) + 1);
    }
  }
  IdVector<DeviceId, Queue> queues(count);
  IdVector<NodeId, std::uint32_t> waiting(labels.size());
  for (const NodeId node : labels.ids()) {
    if (labels[node] != kNone<DeviceId>) {
      waiting[node] = static_cast<std::uint32_t>(problem.before[node].size());
      queues[labels[node]].foreign +=
          std::ranges::count_if(problem.before[node], [&](NodeId earlier) { return labels[earlier] != labels[node]; });
      if (waiting[node] == 0) {
        queues[labels[node]].push(node);
      }
    }
  }

  Solution solution{IdVector<NodeId, StageId>(labels.size(), kNone<StageId>), {}};
  const bool limits_stages = problem.limits_stages();
  while (true) {
    const auto urgency = [&](DeviceId id) {
      const bool may_return = limits_stages && index(id) < problem.devices.size() && !problem.devices[id].one_stage;
      return std::tuple(queues[id].ready.empty(), queues[id].foreign > 0 && !may_return, queues[id].first);
    };
    DeviceId device{};
    for (const DeviceId id : queues.ids()) {
      if (urgency(id) < urgency(device)) {
        device = id;
      }
    }
    Queue& queue = queues[device];
    if (queue.ready.empty()) {
      return solution;
    }
    const StageId stage = solution.device.add(device);
    while (!queue.ready.empty()) {
      const NodeId node = queue.ready.back();
      queue.ready.pop_back();
      solution.stage[node] = stage;
      for (const NodeId later : problem.after[node]) {
        if (labels[later] != kNone<DeviceId>) {
          queues[labels[later]].foreign -= labels[later] == device ? 0 : 1;
          if (--waiting[later] == 0) {
            queues[labels[later]].push(later);
          }
        }
      }
    }
    queue.first = kNone<NodeId>;
  }
}

std::optional<Solution> in_running_order(const Problem& problem, Solution solution) {
  const Rows<StageId, NodeId> members = members_of(solution);
  IdVector<StageId, std::ptrdiff_t> waiting(members.size());
  for (const NodeId node : problem.nodes.ids()) {
    const StageId own = solution.stage[node];
    waiting[own] += std::ranges::count_if(problem.before[node], [&](NodeId n) { return solution.stage[n] != own; });
  }
  std::priority_queue<NodeId, std::vector<NodeId>, std::greater<>> ready;  // Stages, by their first nodes.
  std::size_t filled = 0;
  for (const StageId stage : members.ids()) {
    filled += members[stage].empty() ? 0 : 1;
    if (!members[stage].empty() && waiting[stage] == 0) {
      ready.push(members[stage].front());
    }
  }
  IdVector<StageId, StageId> renamed(members.size());
  IdVector<StageId, DeviceId> devices;
  devices.reserve(filled);
  while (!ready.empty()) {
    const StageId stage = solution.stage[ready.top()];
    ready.pop();
    renamed[stage] = devices.add(solution.device[stage]);
    for (const NodeId node : members[stage]) {
      for (const NodeId later : problem.after[node]) {
        if (const StageId next = solution.stage[later]; next != stage && --waiting[next] == 0) {
          ready.push(members[next].front());
        }
      }
    }
  }
  if (devices.size() < filled) {
    return std::nullopt;
  }
  for (StageId& stage : solution.stage) {
    stage = renamed[stage];
  }
  solution.device = std::move(devices);
  return solution;
}

Solution joined(const Solution& solution) {
  return stages_along(run_order(solution), solution.labels());
}

}  // namespace cleave
