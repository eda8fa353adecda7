#pragma once

#include "frontend/analysis.h"

namespace cleave {

/// Adds the weights that are no ordinary storage: quantized and sparse tensors, and the objects in which quantized
/// layers keep theirs packed. Only the host can read them, so each stays there, with its first reader.
void add_packed_weights(const Analysis& analysis, TaskGraph& graph);

}  // namespace cleave
