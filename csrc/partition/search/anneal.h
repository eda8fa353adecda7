#pragma once

#include "cost/problem.h"

namespace cleave {

/// Where moves start.
enum class Scope : std::uint8_t {
  kBorders,   ///< Mostly where stages meet.
  kOneStage,  ///< In one stage and its surroundings, chosen by the seed.
  kEachNode,  ///< At each node in turn, and only downhill. It ignores `heat`.
};

struct AnnealOptions {
  std::size_t steps = 0;
  double heat = 0;  ///< The first temperature, as a share of what one stage of the start takes.
  unsigned seed = 0;
  Scope scope = Scope::kBorders;
};

/// What one more stage must gain over a solution of this value. It keeps out stages that gain next to nothing.
Seconds stage_price(const Problem& problem, const Solution& solution, Seconds value);

/// Simulated annealing from a solution that obeys the rules, and need not fit. It shifts the borders between stages,
/// opens stages, reorders them and changes their devices. Returns the best solution within `room` that it met.
std::optional<Solution> anneal(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               const AnnealOptions& options);

}  // namespace cleave
