#pragma once

#include <functional>

#include "cost/problem.h"

/// Searches that change only the nodes' devices, keep their order, and go by the exact memory. They reach the fits that
/// are too tight for the memory estimate, and the packings that no cut of an order gives.
namespace cleave {

/// Gives each device's exact memory for a solution, in about `steps` steps.
struct TrueMemory {
  std::function<DeviceBytes(const Solution&)> of{};
  std::size_t steps = 0;
};

/// Sets of nodes that are worth moving as one, such as those of a module. They may overlap.
using MoveUnits = std::vector<std::vector<NodeId>>;

struct RelabelOptions {
  const TrueMemory& memory;
  const MoveUnits& units;
  std::size_t steps = 0;
  unsigned seed = 0;
};

struct Repaired {
  std::optional<Solution> solution;  ///< Nothing, if it met none that fits.
  double least_excess;               ///< How near it came, as a share of the devices' mean capacity.
};

/// Anneals a solution that obeys the rules until it fits.
Repaired repair(const Problem& problem, const Solution& start, const RelabelOptions& options);

/// Anneals a solution that fits. Returns the best that it met, judged as if stages never overlapped.
Solution relabel(const Problem& problem, const Solution& start, const RelabelOptions& options);

/// Moves one unit or stage at a time to another device, while any such move fits, and saves time or a stage.
Solution descend(const Problem& problem, const Solution& start, const RelabelOptions& options);

}  // namespace cleave
