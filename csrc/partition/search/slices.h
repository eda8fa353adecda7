#pragma once

#include "cost/problem.h"

namespace cleave {

/// The best cuts of several topological orders into consecutive slices, one for each device, by dynamic programming.
/// For latency it takes the slices to run one after another. Where a device may run several stages, a node that its
/// slice's device cannot take goes to one that can, and a group goes where its first node does, so a result may be
/// over `room`. It takes about `steps` steps, or one order's.
std::vector<Solution> slice_orders(const Problem& problem, const DeviceBytes& room, std::size_t steps);

}  // namespace cleave
