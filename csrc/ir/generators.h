#pragma once

#include "ir/program.h"

namespace cleave {

/// Replaces each constant generator that the graph seeds with a node at the top that makes it. LibTorch folds
/// `torch.Generator()` into such a constant, but saves a constant anew at each use. The seeding and the draws would
/// then each get another generator. One that the graph does not seed stays, as its state goes on from call to call.
void unfold_generators(jit::Graph& graph);

}  // namespace cleave
