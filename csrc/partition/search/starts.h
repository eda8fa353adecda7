#pragma once

#include "partition/search/relabel.h"

/// Starting points that plain slices of an order miss. They need not fit, or obey the rules.
namespace cleave {

/// Slices in which each node that reads a shared weight runs where that weight is, if sending it would cost more than
/// sending the node's other tensors. A tied head thus returns to its embedding's device. Empty if nothing is shared.
std::vector<Solution> slice_with_ties(const Problem& problem, const DeviceBytes& room, std::size_t steps);

/// Slices of what a minimum cut keeps on the devices with a limit. The rest goes to those without one.
std::vector<Solution> slice_beside_overflow(const Problem& problem, const DeviceBytes& room, std::size_t steps);

/// Slices that obey the rules, cut as if the devices had their capacities, and then more and more. Those whose exact
/// memory passes the capacities least come first.
std::vector<Solution> nearly_fitting(const Problem& problem, const TrueMemory& memory,
                                     std::size_t most_stretches = SIZE_MAX);

}  // namespace cleave
