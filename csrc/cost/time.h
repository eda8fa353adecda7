#pragma once

#include "cost/memory.h"
#include "cost/problem.h"

namespace cleave {

/// Times that were measured or that the user gave, in terms of a graph.
struct Costs {
  /// For each device, nothing or a time for each task, with all its trips. A negative one is left to the roofline.
  IdVector<DeviceId, IdVector<TaskId, Seconds>> times{};
  std::vector<Link> links{};  ///< The user's, which go over those that were measured.
  std::vector<Link> measured_links{};
  bool are_profiled = false;

  /// Whether the user said anything about the device's speed.
  [[nodiscard]] bool knows(const Devices& devices, DeviceId id) const;
  [[nodiscard]] bool has_times(DeviceId id) const { return index(id) < times.size() && times[id].size() > 0; }
};

/// The rates of a roofline.
struct Rates {
  double flops;
  double bytes;
  bool fuses = false;  ///< It has kernels for fused groups.
  bool operator==(const Rates&) const = default;
};

/// The device's own, or else nominal ones: orders of magnitude, good for comparing plans and not for predicting.
Rates rates_of(const Device& device);

/// What an operator reads and writes.
Bytes bytes_moved(const TaskGraph& graph, const Step& step);

/// Each task's time on the example: that of its operations or of its bytes, whichever is longer.
IdVector<TaskId, Seconds> roofline(const TaskGraph& graph, Rates rates);

/// Each task's time by `costs`, and where they say nothing by the roofline.
IdVector<TaskId, Seconds> task_times(const TaskGraph& graph, const Devices& devices, const Costs& costs, DeviceId id);

/// For each sender, for each receiver. Throws for a link that makes no sense.
std::vector<LinkCost> link_costs_of(const Devices& devices, const Costs& costs);

/// The time to make the given copies, at a nominal rate and latency.
Seconds transfer_time(const TaskGraph& graph, const std::vector<Transfer>& transfers);

}  // namespace cleave
