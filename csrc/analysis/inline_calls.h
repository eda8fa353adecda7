#pragma once

#include "analysis/program.h"

namespace cleave {

/// A copy of `graph` with every call and forked task inlined, and each node's scope set to its module's path.
/// The executor's profiling nodes are left out.
/// `self` is the object behind the first input, or None for a graph that has no module.
///
/// LibTorch's own inliner takes each callee's optimised graph, which differs with the executor's settings, and it
/// leaves calls through module interfaces in place.
std::shared_ptr<jit::Graph> inline_calls(jit::Graph& graph, const c10::IValue& self);

}  // namespace cleave
