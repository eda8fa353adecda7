#pragma once

#include "ir/program.h"

namespace cleave {

/// Moves views of weights, such as `self.w.t()`, out of loops. Otherwise each iteration would make a new value, and
/// transfer it to whichever device reads it.
void hoist_weight_views(jit::Graph& graph, const Attributes& attributes);

}  // namespace cleave
