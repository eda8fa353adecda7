#pragma once

#include "transform/split/rewrite.h"

namespace cleave {

/// Builds the split form of a bare graph, analysed with `weights_stay`. The stages become functions of `unit`, and
/// read lasting device copies of the weights. `analysis` is used up, as its graph becomes the result.
std::shared_ptr<jit::Graph> rewrite_graph(Analysis analysis, const Layout& layout, jit::CompilationUnit& unit);

}  // namespace cleave
