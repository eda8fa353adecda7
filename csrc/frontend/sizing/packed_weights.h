#pragma once

#include <map>

#include "frontend/analysis.h"

namespace cleave {

/// For each task that takes packed weights, those weights.
using PackedWeights = std::multimap<TaskId, WeightId>;

/// Adds the weights that are no ordinary storage: quantized and sparse tensors, and the objects in which quantized
/// layers keep theirs packed. Only the host can read them, so each stays there, with its first reader.
PackedWeights add_packed_weights(const Analysis& analysis, TaskGraph& graph);

/// Records that each step which multiplies with packed weights reads them, so that its time counts that traffic.
void add_packed_reads(const PackedWeights& packed, TaskGraph& graph);

}  // namespace cleave
