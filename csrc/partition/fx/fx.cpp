#include "partition/fx/fx.h"

#include <algorithm>

#include "cost/coarsen.h"
#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/memory_budget.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr int kMostRounds = 8;
constexpr std::string_view kRemedy = "give the devices more memory, or add the host with --device cpu";

/// Everything on the first device that supports and holds it all, but for nodes bound to the caller. Nothing if none.
std::optional<Solution> on_one_device(const Lowering& lowering) {
  const Problem& problem = lowering.problem;
  for (const DeviceId id : lowering.devices.offered()) {
    Load load;
    bool runs_all = id != lowering.devices.overflow();
    for (const NodeId node : problem.nodes.ids()) {
      load.add(problem.allows(node, id) ? problem.nodes[node].least : Load());
      runs_all = runs_all && (problem.allows(node, id) || lowering.graph.tasks[lowering.task_of[node]].on_caller);
    }
    if (runs_all && load.total() <= problem.devices[id].capacity) {
      Solution solution = lowering.lower(all_on(lowering.graph, lowering.devices, id));
      if (fits(lowering.true_memory(solution), problem.capacities())) {
        return solution;
      }
    }
  }
  return std::nullopt;
}

void refuse_too_large(const Lowering& lowering) {
  const Problem& problem = lowering.problem;
  const Devices& devices = lowering.devices;
  Bytes offered = 0;
  for (const DeviceId id : devices.offered()) {
    offered += std::min(devices.capacity(id), kUnlimited - offered);
  }
  Bytes needed = 0;
  for (const NodeId node : problem.nodes.ids()) {
    DeviceId largest = problem.fastest(node);
    for (const DeviceId id : devices.ids()) {
      if (problem.allows(node, id) && devices.capacity(id) > devices.capacity(largest)) {
        largest = id;
      }
    }
    const Load& load = problem.nodes[node].least;
    if (load.total() > devices.capacity(largest)) {
      fail_to_place("one node does not fit: {} needs {}, and the largest device for it, {}, has {}\n  {}",
                    lowering.graph.tasks[lowering.task_of[node]].name, format_bytes(load.total()),
                    devices[largest].name, format_bytes(devices.capacity(largest)), kRemedy);
    }
    needed += devices.is_offered(largest) ? load.size : 0;
  }
  if (needed > offered) {
    fail_to_place("the devices have too little memory: the model needs at least {}, and they offer {} in all\n  {}",
                  format_bytes(needed), format_bytes(offered), kRemedy);
  }
}

IdVector<NodeId, TaskId> heaviest_tasks(const Lowering& lowering, const Coarsening& grouped) {
  IdVector<NodeId, TaskId> tasks(grouped.problem.nodes.size());
  IdVector<NodeId, Bytes> most(tasks.size(), -1);
  for (const NodeId node : lowering.problem.nodes.ids()) {
    if (const NodeId cluster = grouped.cluster[node]; lowering.problem.nodes[node].load.size > most[cluster]) {
      most[cluster] = lowering.problem.nodes[node].load.size;
      tasks[cluster] = lowering.task_of[node];
    }
  }
  return tasks;
}

}  // namespace

void refuse_without_operators(const Lowering& lowering, std::string_view name) {
  if (lowering.problem.nodes.size() == 0) {
    fail_to_place(
        "the module has no operators, so {} has nothing to partition\n  use it as it is, or use the strategy auto",
        name);
  }
}

Placement run_fx_strategy(const Lowering& lowering, std::string_view name,
                          const std::function<std::optional<Solution>(const FxJob&)>& partition, bool keeps_stages) {
  refuse_without_operators(lowering, name);
  if (const std::optional<Solution> whole = on_one_device(lowering)) {
    return lowering.raise(*whole);
  }
  refuse_too_large(lowering);
  const Problem& problem = lowering.problem;
  const Coarsening grouped = coarsen_groups(problem, SIZE_MAX);
  const IdVector<NodeId, TaskId> tasks = heaviest_tasks(lowering, grouped);
  MemoryBudget budget(problem.capacities(), MemoryBudget::Backoff::kWholeExcess);
  std::optional<Placement> placement;
  budget.retry(kMostRounds, [&](int /*round*/) {
    const std::optional<Solution> found =
        partition({grouped.problem, budget.room(), lowering.devices.overflow(), tasks});
    if (!found) {
      return;
    }
    const Solution solution =
        grouped.expand(keeps_stages || problem.time_model == TimeModel::kDataflow ? *found : joined(*found));
    if (!obeys_rules(problem, solution)) {
      fail_to_place("{} would part nodes that must share a device\n  use the strategy auto, which keeps them together",
                    name);
    }
    const auto estimate = [&] { return memory_of(grouped.problem, *found, &Problem::Node::load); };
    if (budget.admit(lowering.true_memory(solution), estimate)) {
      placement = lowering.raise(solution);
    }
  });
  if (placement) {
    return *std::move(placement);
  }
  fail_to_place("{} found no partitions that fit the devices\n  use the strategy auto, {}", name, kRemedy);
}

}  // namespace cleave
