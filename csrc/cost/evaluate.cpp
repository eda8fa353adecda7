#include "cost/evaluate.h"

#include <algorithm>

#include "cost/schedule.h"
#include "cost/staging.h"

namespace cleave {
namespace {

constexpr auto kOwnRank = [](StageId stage) { return stage; };

IdVector<StageId, Seconds> busy_times(const Problem& problem, const Solution& solution) {
  IdVector<StageId, Seconds> busy(solution.device.size());
  for (const NodeId node : problem.nodes.ids()) {
    if (solution.stage[node] != kNone<StageId>) {
      busy[solution.stage[node]] += problem.time(node, solution.device_of(node));
    }
  }
  for (const TensorId tensor : problem.tensors.ids()) {
    charge(problem, solution, tensor, kOwnRank, [&](StageId stage, Seconds time) { busy[stage] += time; });
  }
  return busy;
}

Seconds busiest(const Problem& problem, const Solution& solution) {
  const IdVector<StageId, Seconds> busy = busy_times(problem, solution);
  IdVector<DeviceId, Seconds> total(problem.devices.size());
  for (const StageId stage : busy.ids()) {
    total[solution.device[stage]] += busy[stage];
  }
  return *std::ranges::max_element(total);
}

Seconds latency(const Problem& problem, const Solution& solution) {
  const IdVector<StageId, Seconds> busy = busy_times(problem, solution);
  if (problem.is_serial()) {
    return std::accumulate(busy.begin(), busy.end(), 0.0);
  }
  const Rows<StageId, NodeId> members = members_of(solution);
  IdVector<NodeId, Seconds> done(problem.nodes.size());
  const auto ready = [&](NodeId node) {
    Seconds time = 0;
    for (const NodeId earlier : problem.before[node]) {
      time = std::max(time, done[earlier]);
    }
    return time;
  };
  Schedule schedule(problem.devices.size());
  for (const StageId stage : busy.ids()) {
    const DeviceId device = solution.device[stage];
    Seconds inputs = 0;
    for (const NodeId node : members[stage]) {
      inputs = std::max(inputs, ready(node));
    }
    const Seconds end = schedule.run(device, problem.devices[device].blocking, inputs, busy[stage]);
    for (const NodeId node : members[stage]) {
      done[node] = end;
    }
  }
  return schedule.end();
}

}  // namespace

Seconds dataflow_latency(const Problem& problem, const Solution& solution, const LinkCost& within) {
  const Rows<StageId, NodeId> members = members_of(solution);
  IdVector<NodeId, Seconds> depth(problem.nodes.size());
  IdVector<StageId, Seconds> done(members.size());
  IdVector<StageId, std::pair<StageId, Seconds>> sent(members.size(), {kNone<StageId>, 0});
  IdVector<TensorId, StageId> counted(problem.tensors.size(), kNone<StageId>);
  Seconds last = 0;
  for (const StageId stage : members.ids()) {
    const DeviceId device = solution.device[stage];
    Seconds start = 0;
    Seconds length = 0;
    for (const NodeId node : members[stage]) {
      for (const NodeId earlier : problem.before[node]) {
        if (solution.stage[earlier] == stage) {
          depth[node] = std::max(depth[node], depth[earlier]);
        } else {
          start = std::max(start, done[solution.stage[earlier]]);
        }
      }
      depth[node] += problem.time(node, device);
      length = std::max(length, depth[node]);
      for (const TensorId id : problem.touched[node]) {
        const Problem::Tensor& tensor = problem.tensors[id];
        if (tensor.maker < node && solution.stage[tensor.maker] != stage && counted[id] != stage) {
          counted[id] = stage;
          const StageId source = solution.stage[tensor.maker];
          const Seconds so_far = sent[source].first == stage ? sent[source].second : 0;
          const DeviceId home = solution.device[source];
          sent[source] = {stage, so_far + tensor.time(home == device ? within : problem.link_cost(home, device))};
          start = std::max(start, done[source] + sent[source].second);
        }
      }
    }
    done[stage] = start + length;
    last = std::max(last, done[stage]);
  }
  return last;
}

Seconds value_of(const Problem& problem, const Solution& solution) {
  if (problem.objective == Objective::kThroughput) {
    return busiest(problem, solution);
  }
  return problem.time_model == TimeModel::kDataflow ? dataflow_latency(problem, solution) : latency(problem, solution);
}

bool obeys_rules(const Problem& problem, const Solution& solution) {
  for (const NodeId node : problem.nodes.ids()) {
    const GroupId group = problem.nodes[node].group;
    if (!problem.allows(node, solution.device_of(node)) ||
        (group != kNone<GroupId> && solution.device_of(problem.groups[group].front()) != solution.device_of(node))) {
      return false;
    }
  }
  return keeps_to_one_stage(problem, solution);
}

bool keeps_to_one_stage(const Problem& problem, const Solution& solution) {
  DeviceSet used;
  for (const DeviceId device : solution.device) {
    if (problem.devices[device].one_stage && used[index(device)]) {
      return false;
    }
    used.set(index(device));
  }
  return true;
}

bool fits(const DeviceBytes& memory, const DeviceBytes& room) {
  return std::ranges::equal(memory, room, std::less_equal{});
}

}  // namespace cleave
