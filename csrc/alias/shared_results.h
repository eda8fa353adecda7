#pragma once

#include "alias/points_to.h"

namespace cleave {

/// Keeps results that view one another, or an argument, from being made of separate copies.
///
/// For `y = f(x); return y, y[0]`, the `select` gets `follows_base`: it views `y` itself, wherever that is, and not a
/// copy on its own device. `results_share` then says that the two must go to the caller together.
void keep_results_shared(const Program& program, const PointsToGraph& graph, Effects& effects);

}  // namespace cleave
