#pragma once

#include <array>

#include "cost/memory_estimate.h"
#include "cost/problem.h"

/// What a solution costs. A node whose stage is kNone is not placed yet, and counts for nothing.
namespace cleave {

/// The solution's latency or, for throughput, the time of its busiest device.
Seconds value_of(const Problem& problem, const Solution& solution);

/// Latency by the dataflow model, whatever the problem's own. `within` prices transfers between stages of one device.
Seconds dataflow_latency(const Problem& problem, const Solution& solution, const LinkCost& within = {});

/// Whether the solution keeps to the allowed devices, the groups, and the number of stages that a device may run.
bool obeys_rules(const Problem& problem, const Solution& solution);

/// Whether the solution obeys `Processor::one_stage`.
bool keeps_to_one_stage(const Problem& problem, const Solution& solution);

/// Whether no device holds more than its room.
bool fits(const DeviceBytes& memory, const DeviceBytes& room);

/// Calls `pay(stage, seconds)` for each transfer of one tensor. A tensor goes to each device
/// once, at the cost of the first stage that reads it there. `rank(stage)` gives the order in which stages run.
template <class Rank, class Pay>
void charge(const Problem& problem, const Solution& solution, TensorId id, const Rank& rank, const Pay& pay) {
  const Problem::Tensor& tensor = problem.tensors[id];
  const StageId source = tensor.maker == kNone<NodeId> ? kNone<StageId> : solution.stage[tensor.maker];
  if (source == kNone<StageId> && tensor.maker != kNone<NodeId>) {
    return;
  }
  const DeviceId home = source == kNone<StageId> ? problem.caller : solution.device[source];
  std::array<StageId, kMostDevices> payers;
  std::size_t count = 0;
  for (const NodeId reader : problem.readers[id]) {
    const StageId stage = solution.stage[reader];
    if (stage == kNone<StageId> || (solution.device[stage] == home && source != kNone<StageId>)) {
      continue;
    }
    std::size_t at = 0;
    while (at < count && solution.device[payers[at]] != solution.device[stage]) {
      ++at;
    }
    if (at == count) {
      payers[at] = stage;
      ++count;
    } else if (rank(stage) < rank(payers[at])) {
      payers[at] = stage;
    }
  }
  for (std::size_t at = 0; at < count; ++at) {
    const DeviceId device = solution.device[payers[at]];
    if (device != home) {
      pay(payers[at], tensor.time(problem.link_cost(home, device)));
    }
  }
  if (count > 0 && source != kNone<StageId> && problem.devices[home].send_per_byte > 0) {
    pay(source, problem.devices[home].send_per_byte * tensor.bytes);
  }
}

}  // namespace cleave
