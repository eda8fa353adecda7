#pragma once

#include <unordered_map>
#include <vector>

#include "frontend/analysis.h"

namespace cleave {

/// The last use of each value, and the values that each region (an `If` or a `Loop`) takes from outside.
struct Liveness {
  struct Region {
    std::vector<jit::Value*> free;
    std::unordered_set<const jit::Value*> copied;  ///< Values of which some operator inside may use a copy.
    /// For a loop: the values that are transferred before it starts, each with the node in the loop that reads it.
    std::vector<std::pair<jit::Value*, jit::Node*>> sent_ahead;
  };

  /// For each node, the values defined in its block that are dead once it has run.
  std::unordered_map<const jit::Node*, std::vector<const jit::Value*>> dead_after;
  std::unordered_map<const jit::Node*, Region> regions;
  /// For each side of an `If`, the region's free values that must be copied before that side is tried though not
  /// taken. The others are containers whose tensors it does not write to, and which it can so use as they are.
  std::unordered_map<const jit::Block*, std::unordered_set<const jit::Value*>> at_risk;
  std::unordered_set<const jit::Block*> computing;  ///< The blocks that compute on tensors, at any depth.
};

Liveness find_liveness(const MethodAnalysis& method);

}  // namespace cleave
