#pragma once

#include <vector>

#include "alias/effects.h"

namespace cleave {

/// Says that `to` may be, view or hold the memory of `from`, or the memory of something that `from` holds.
struct AliasEdge {
  jit::Value* from;
  jit::Value* to;
  Operand* operand;  ///< The operator's input that is viewed; null for host work and control flow.
};

/// The alias edges that one node makes between mutable values. Reads and assignments of a module's attributes are left
/// to PointsToBuilder. Each `operand` points into `effect`.
std::vector<AliasEdge> alias_edges_of(jit::Node* node, Effect& effect);

}  // namespace cleave
