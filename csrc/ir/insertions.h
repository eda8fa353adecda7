#pragma once

#include <unordered_map>

#include "ir/program.h"

namespace cleave {

/// Inserts any number of nodes in the middle of a block, in linear time.
///
/// LibTorch numbers the nodes of a block with gaps, and an insertion halves a gap. When one is used up, it numbers the
/// whole block anew, so many insertions at one place take quadratic time. Only appending is always cheap. So the nodes
/// for a busy place are appended to a block of their own, and `finish` then appends all nodes anew, in their final
/// order.
class Insertions {
 public:
  /// The insertion point for a node that is to run before `place`, and after those that were given for it earlier.
  [[nodiscard]] jit::Node* before(jit::Node* place);

  /// Moves the nodes to their places. The graph is not valid until then.
  void finish();

 private:
  struct Place {
    int requests = 0;
    jit::Node* holder = nullptr;  ///< A node just before the place, in whose one block the inserted nodes wait.
  };

  std::unordered_map<const jit::Node*, Place> places_;
};

}  // namespace cleave
