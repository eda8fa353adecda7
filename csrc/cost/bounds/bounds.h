#pragma once

#include "cost/problem.h"

/// Values below which no solution gets. docs/planner.md gives the argument for each.
namespace cleave {

/// The best of the bounds that take linear time. Forever means that nothing fits.
Seconds quick_bound(const Problem& problem);

/// The best of those that take up to a fixed number of steps more. `known` is the value of some solution.
Seconds thorough_bound(const Problem& problem, Seconds known);

// The parts.

/// The slowest node, and all the work spread evenly over the devices.
Seconds work_bound(const Problem& problem, const DeviceKinds& kinds);

/// For stages that never overlap: every node on its fastest device, as far as the devices with a limit hold them.
Seconds overflow_bound(const Problem& problem, const DeviceKinds& kinds);

/// Paths that are likely to be critical: the longest by time, by memory, and by both with the bytes that pass.
std::vector<std::vector<NodeId>> long_paths(const Problem& problem, const DeviceKinds& kinds);

/// For latency: a path's nodes, and the transfers along it that memory and support force.
Seconds path_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path);

/// For latency with one stage on each device: the stages that a path runs through, each at the least that a stage
/// with that part of the path can cost.
Seconds interval_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path, Seconds known,
                       std::size_t steps);

}  // namespace cleave
