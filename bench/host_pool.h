#pragma once

#include "workload.h"

/// The published latency workloads have a pool of hosts, which runs any number of nodes at once. Cleave has no such
/// device, so it plans with a few hosts, and these functions judge and improve its split by the benchmark's own rule.
namespace cleave::bench {

/// When the last node ends. kForever if an accelerator is too full, or if the accelerators' stages form a cycle.
Seconds pooled_latency(const Workload& workload, const NodeLabels& labels);

/// Anneals a split by moving a few neighbouring nodes at a time. The result is no slower.
NodeLabels anneal_with_pool(const Workload& workload, NodeLabels labels);

/// The planner's bounds that hold for any number of hosts. `known` is the latency of some split.
Seconds pooled_bound(const Workload& workload, Seconds known);

}  // namespace cleave::bench
