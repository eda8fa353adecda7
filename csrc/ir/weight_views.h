#pragma once

#include "ir/program.h"

namespace cleave {

/// Moves views of weights, such as `self.w.t()`, out of loops. Otherwise each trip would make a new value, and send it
/// to whichever device reads it.
void hoist_weight_views(jit::Graph& graph, const Attributes& attributes);

}  // namespace cleave
