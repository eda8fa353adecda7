#pragma once

#include <functional>

#include "ir/program.h"

namespace cleave {

/// Runs `passes` with the graph's reads of `attributes` temporarily replaced by placeholder nodes, the stand-ins. The
/// reads must be at the top of the graph. Those that are still used afterwards come back there, as new nodes.
///
/// This saves time. LibTorch's passes build an AliasDb, at a cost quadratic in the number of values that may alias
/// anything of their type, as each read may. Hundreds of stand-ins share one such value, with the same conclusions.
void with_stand_ins(jit::Graph& graph, const Attributes& attributes, const std::function<void()>& passes);

}  // namespace cleave
