#pragma once

#include "frontend/analysis.h"

namespace cleave {

/// Fills `after` for every task of a method, block by block, with O(nodes × depth) edges.
///
/// A task that raises, prints, or writes to what the caller or the module can see is a barrier: nothing moves across
/// it, so the same things have happened whenever an exception leaves the method.
void add_dependencies(const MethodAnalysis& method, const std::vector<TaskId>& body, Analysis& analysis);

}  // namespace cleave
