#pragma once

#include <unordered_map>
#include <vector>

#include "frontend/analysis.h"

namespace cleave {

/// When the interpreter lets go of values, and what each region takes from outside.
struct Liveness {
  struct Region {
    std::vector<jit::Value*> free;
    std::unordered_set<const jit::Value*> copied;  ///< Values of which some operator inside may use a copy.
    /// For a loop: the values that are sent before it starts, each with the node that it is for.
    std::vector<std::pair<jit::Value*, jit::Node*>> sent_ahead;
  };

  /// The values of a node's own block that nothing needs after it.
  std::unordered_map<const jit::Node*, std::vector<const jit::Value*>> dead_after;
  std::unordered_map<const jit::Node*, Region> regions;
  std::unordered_set<const jit::Block*> computing;  ///< The blocks with an operator somewhere inside.
};

Liveness find_liveness(const MethodAnalysis& method);

}  // namespace cleave
