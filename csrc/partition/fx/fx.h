#pragma once

#include <functional>

#include "partition/strategy.h"

/// The strategies of torch.fx's accelerator partitioner. Each throws, with the reason, where it finds no placement.
/// All but `aot_based` put a model that fits one device on the first such device.
namespace cleave {

/// `size_based`: fills the smallest device that fits, in program order, then packs the leftover nodes one by one.
Placement place_by_size(const Lowering& lowering, const StrategyOptions& options);

/// `sparse_nn`: packs the embedding tables on devices of one size, and gives each of those a copy of the dense part.
Placement place_sparse_nn(const Lowering& lowering, const StrategyOptions& options);

/// `cost_aware`: from one node a partition, merges the pair that most lowers the critical path, while any fits.
Placement place_cost_aware(const Lowering& lowering, const StrategyOptions& options);

/// `kl_based`: `size_based`, then `kernighan_lin`.
Placement place_by_kernighan_lin(const Lowering& lowering, const StrategyOptions& options);

/// `aot_based`: the user's partitions and devices, checked.
Placement place_ahead_of_time(const Lowering& lowering, const StrategyOptions& options);

/// Adds a copy of all stages for each further set of idle devices that can hold them. The host is shared.
void saturate_host(const TaskGraph& graph, const Devices& devices, Placement& placement);

// Helpers that these strategies share.

/// The input of a strategy: a problem coarsened so that nodes that must share a device are one, and the memory to use.
struct FxJob {
  const Problem& problem;
  const DeviceBytes& room;
  DeviceId overflow;                     ///< `Devices::overflow`, which may be kNone.
  const IdVector<NodeId, TaskId>& task;  ///< For each node, the task in it that takes the most memory.
};

/// Throws for a model that torch.fx would refuse. Otherwise runs `partition` with less and less room until its exact
/// memory fits. Consecutive stages on a device are joined, except with `keeps_stages` or the dataflow time model.
Placement run_fx_strategy(const Lowering& lowering, std::string_view name,
                          const std::function<std::optional<Solution>(const FxJob&)>& partition,
                          bool keeps_stages = false);

void refuse_without_operators(const Lowering& lowering, std::string_view name);

std::optional<Solution> partition_by_size(const FxJob& job);

/// Moves and swaps nodes between stages while the critical path of the dataflow model falls.
Solution kernighan_lin(const Problem& problem, const DeviceBytes& room, Solution solution,
                       DeviceId overflow = kNone<DeviceId>);

/// Only for the dataflow model, in which partitions on one device run in parallel. Splits the stages into single nodes,
/// anneals their devices for about `steps` steps, and merges them again wherever that costs no time. The result is no
/// slower than `solution`, unless `solution` exceeds `room`.
Solution anneal_dataflow(const Problem& problem, const DeviceBytes& room, Solution solution, DeviceId overflow,
                         std::size_t steps);

/// Gives each stage a device, and several may share one. The largest stage goes first, to the device with the least
/// room that takes it, or else to the overflow. Returns the bytes that overflow, or nothing if a stage finds no device.
std::optional<Bytes> map_to_devices(const FxJob& job, Solution& solution);

}  // namespace cleave
