#pragma once

#include "cost/memory.h"
#include "cost/problem.h"

namespace cleave {

/// Times that were measured or that the user gave, in terms of a graph.
struct Costs {
  /// By device: empty, or each task's time over all loop trips. A negative time means that the roofline estimates it.
  IdVector<DeviceId, IdVector<TaskId, Seconds>> times{};
  std::vector<Link> links{};  ///< Given by the user. They override `measured_links`.
  std::vector<Link> measured_links{};
  bool are_profiled = false;

  /// Whether the user said anything about the device's speed.
  [[nodiscard]] bool knows(const Devices& devices, DeviceId id) const;
  [[nodiscard]] bool has_times(DeviceId id) const { return index(id) < times.size() && times[id].size() > 0; }
};

/// A device's speed in the roofline model: operations and bytes of memory traffic per second.
struct Rates {
  double flops;
  double bytes;
  Seconds call = 0;    ///< What it costs to start an operator, however small.
  bool fuses = false;  ///< It has kernels for fused groups.
  bool operator==(const Rates&) const = default;
};

/// The rates given for the device, or else nominal ones, which are good for comparing plans and not for predicting.
Rates rates_of(const Device& device);

/// What an operator reads and writes.
Bytes bytes_moved(const TaskGraph& graph, const Step& step);

/// Estimates each task's time as a call, plus its arithmetic or its memory traffic, whichever is longer.
IdVector<TaskId, Seconds> roofline(const TaskGraph& graph, Rates rates);

/// Each task's time by `costs`, and where they say nothing by the roofline.
IdVector<TaskId, Seconds> task_times(const TaskGraph& graph, const Devices& devices, const Costs& costs, DeviceId id);

/// The link costs as a matrix with a row for each sender. Throws for an unknown device, or an invalid rate or latency.
std::vector<LinkCost> link_costs_of(const Devices& devices, const Costs& costs);

/// The time to make the given copies, at a nominal rate and latency.
Seconds transfer_time(const TaskGraph& graph, const std::vector<Transfer>& transfers);

}  // namespace cleave
