#pragma once

#include "partition/search/anneal.h"

namespace cleave {

/// Multilevel refinement. It anneals a problem whose nodes are long runs of the start's nodes, then one with shorter
/// runs of the result's, and so on down to single nodes. Nothing, if it met no solution within `room`.
std::optional<Solution> refine(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               AnnealOptions options);

}  // namespace cleave
