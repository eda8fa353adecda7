#pragma once

#include <vector>

#include "alias/effects.h"

namespace cleave {

/// The memory of `from`, or something that it holds, may come to be that of `to`, or to be held by it.
struct AliasEdge {
  jit::Value* from;
  jit::Value* to;
  Operand* operand;  ///< The operator's input that is viewed; null for host work and control flow.
};

/// The edges that one node makes, between values that can be written to. Those through a module's attributes are
/// not among them. They point into `effect`.
std::vector<AliasEdge> alias_edges_of(jit::Node* node, Effect& effect);

}  // namespace cleave
