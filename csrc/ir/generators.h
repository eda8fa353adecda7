#pragma once

#include "ir/program.h"

namespace cleave {

/// Replaces each constant generator that the graph seeds with a node at the top that creates it. LibTorch folds
/// `torch.Generator()` into a constant, but saves a separate copy for each use, so the seeding and the draws would get
/// different generators. An unseeded generator stays a constant, as its state carries over from call to call.
void unfold_generators(jit::Graph& graph);

}  // namespace cleave
