#pragma once

#include "cost/problem.h"

/// Lower bounds on the objective: no solution beats them. docs/internals/planner.md gives the argument for each.
namespace cleave {

/// The highest of the bounds that take linear time. kForever means that no solution fits in memory.
Seconds quick_bound(const Problem& problem);

/// A costlier bound, within a fixed step budget, or 0 if it does not apply. `known` is the value of some solution.
Seconds thorough_bound(const Problem& problem, Seconds known);

// The individual bounds that those two combine.

/// The time of the slowest node or, where it applies and is higher, of all work spread evenly over the devices.
Seconds work_bound(const Problem& problem, const DeviceKinds& kinds);

/// For stages that never overlap: the total time if memory-limited devices hold the nodes that gain most per byte.
Seconds overflow_bound(const Problem& problem, const DeviceKinds& kinds);

/// For throughput: the most, over the nodes, of the least time for which a device that runs the node is busy.
Seconds bottleneck_bound(const Problem& problem, const DeviceKinds& kinds, std::size_t steps);

/// For throughput: the time in which the devices can cover all nodes, each with a set whose transfers it pays for.
Seconds cover_bound(const Problem& problem, const DeviceKinds& kinds, Seconds known, std::size_t steps);

/// For stages that never overlap: the total time, with the transfers to and from the device of the node that reads the
/// most tensors. That device has room for only some of their makers.
Seconds hub_bound(const Problem& problem, const DeviceKinds& kinds, Seconds known, std::size_t steps);

/// Paths that are likely to be critical: the longest by time, by memory, and by both with the bytes that pass.
std::vector<std::vector<NodeId>> long_paths(const Problem& problem, const DeviceKinds& kinds);

/// For latency: the time of a path's nodes, plus the transfers that memory limits and operator support force on it.
Seconds path_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path);

/// For latency with one stage on each device: the cheapest way to cut `path` into intervals, where each interval is
/// priced at the least that any stage holding it can cost.
Seconds interval_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path, Seconds known,
                       std::size_t steps);

}  // namespace cleave
