#pragma once

#include "partition/search/exhaustive.h"

namespace cleave {

/// The best throughput with one stage on each device. The first stages of a pipeline always form an ideal, a set that
/// holds all that comes before its nodes, so a dynamic program over the ideals meets every pipeline. It ignores groups,
/// and its solution fits only by `least`. `known` is the value of some solution, or kForever.
ExactResult search_ideals(const Problem& problem, Seconds known, std::size_t steps);

}  // namespace cleave
