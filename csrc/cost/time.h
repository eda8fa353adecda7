#pragma once

#include "cost/memory.h"

namespace cleave {

/// The time to make the given copies, at a nominal rate and latency.
Seconds transfer_time(const TaskGraph& graph, const std::vector<Transfer>& transfers);

/// The time that the example's operators take one after another, by a roofline with nominal rates.
Seconds compute_time(const TaskGraph& graph, const Devices& devices, const Labels& labels);

/// A time below which no placement gets: every operator on its fastest device, and no transfer.
Seconds least_time(const TaskGraph& graph, const Devices& devices);

}  // namespace cleave
