#pragma once

#include "frontend/analysis.h"
#include "graph/placement.h"

namespace cleave {

/// Puts a method's top-level nodes in the placement's order, after all its constants and attribute reads.
void reorder(const Analysis& analysis, const MethodAnalysis& method, const std::vector<TaskId>& order);

/// For a node that is followed by transfers of its results: the last node of those.
using Trailers = std::unordered_map<const jit::Node*, jit::Node*>;

/// Turns each of a method's stages into a function of `unit`, and its nodes into one `prim::CallFunction`.
/// A stage takes along the transfers before its nodes and their trailers, but nothing up to `prologue_end`.
/// The nodes of `analysis` for this method are gone afterwards.
void outline_stages(const Analysis& analysis, const MethodAnalysis& method, const std::vector<Stage>& stages,
                    const jit::Node* prologue_end, const Trailers& trailers, jit::CompilationUnit& unit);

}  // namespace cleave
