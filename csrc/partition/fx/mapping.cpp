#include <algorithm>

#include "cost/memory_estimate.h"
#include "cost/staging.h"
#include "partition/fx/fx.h"

namespace cleave {
namespace {

struct Demand {
  StageId stage{};
  Load load;
  DeviceSet allowed = DeviceSet().set();
};

/// Each stage's memory as if it were alone on its device. Stages that share one take no more than their sum.
std::vector<Demand> demands_of(const Problem& problem, const Solution& solution) {
  const Rows<StageId, NodeId> members = members_of(solution);
  MemoryEstimate estimate(problem);
  std::vector<Demand> demands;
  for (const StageId stage : members.ids()) {
    Demand& demand = demands.emplace_back(Demand{.stage = stage, .load = {}});
    for (const NodeId node : members[stage]) {
      estimate.add(node);
      demand.allowed &= problem.nodes[node].allowed;
    }
    demand.load = estimate.load();
    for (const NodeId node : members[stage]) {
      estimate.remove(node);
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
    solution.device[demand.stage] = device;
    loads[device].add(demand.load);
  }
  return job.overflow == kNone<DeviceId> ? 0 : loads[job.overflow].size;
}

}  // namespace cleave
