#include "partition/fx/mapping.h"

#include <algorithm>

namespace cleave {
namespace {

struct Demand {
  StageId stage{};
  Load load;
  DeviceSet allowed = DeviceSet().set();
};

/// Each stage's memory as if it were alone on its device. Stages that share one take no more than their sum.
std::vector<Demand> demands_of(const Problem& problem, const Solution& solution) {
  std::vector<Demand> demands;
  for (const StageId stage : solution.device.ids()) {
    demands.push_back({.stage = stage, .load = {}});
  }
  for (const NodeId node : problem.nodes.ids()) {
    Demand& demand = demands[index(solution.stage[node])];
    demand.load.add(problem.nodes[node].load);
    demand.allowed &= problem.nodes[node].allowed;
  }
  std::vector<TensorId> last_held(demands.size(), kNone<TensorId>);
  for (const TensorId id : problem.tensors.ids()) {
    const Problem::Tensor& tensor = problem.tensors[id];
    for (const NodeId reader : problem.readers[id]) {
      if (const StageId stage = solution.stage[reader];
          tensor.maker == kNone<NodeId> || solution.stage[tensor.maker] != stage) {
        const bool is_first = std::exchange(last_held[index(stage)], id) != id;
        demands[index(stage)].load.size += tensor.held_per_reader + (is_first ? tensor.held_per_device : 0);
      }
    }
  }
  return demands;
}

}  // namespace

std::optional<Bytes> map_to_devices(const FxJob& job, Solution& solution) {
  std::vector<Demand> demands = demands_of(job.problem, solution);
  std::ranges::sort(demands, {}, [](const Demand& each) {
    return std::tuple(each.allowed.count() > 1, -each.load.size, each.stage);  // Those without a choice go first.
  });
  IdVector<DeviceId, Load> loads(job.room.size());
  for (const Demand& demand : demands) {
    std::tuple<bool, Bytes, DeviceId> best{true, kUnlimited, kNone<DeviceId>};
    for (const DeviceId id : loads.ids()) {
      Load load = loads[id];
      load.add(demand.load);
      if (demand.allowed[index(id)] && load.total() <= job.room[id]) {
        best = std::min(best, {id == job.overflow, job.room[id] - load.total(), id});
      }
    }
    const DeviceId device = std::get<DeviceId>(best);
    if (device == kNone<DeviceId>) {
      return std::nullopt;
    }
    loads[solution.device[demand.stage] = device].add(demand.load);
  }
  return job.overflow == kNone<DeviceId> ? 0 : loads[job.overflow].size;
}

}  // namespace cleave
