#pragma once

#include <functional>

#include "ir/program.h"

namespace cleave {

/// Runs LibTorch's passes on a graph whose reads of `attributes` are replaced for the duration. They must stand at its
/// top, and those that are still used come back there, as new nodes.
///
/// The passes build an AliasDb, which takes time quadratic in the values that may alias anything of their type, as
/// each read may. Hundreds of stand-ins alias one such value, so the passes reach the same conclusions with far fewer.
void with_stand_ins(jit::Graph& graph, const Attributes& attributes, const std::function<void()>& passes);

}  // namespace cleave
