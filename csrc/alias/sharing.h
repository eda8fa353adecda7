#pragma once

#include <vector>

#include "ir/program.h"

/// Aliases, found from one value outwards in the graph as it now is. Each call takes time for the values that it
/// returns, and keeps nothing that an edit could outdate.
namespace cleave {

/// A node's write to one of its inputs.
struct Write {
  jit::Value* target;
  bool rearranges;  ///< It changes a container, and none of the tensors in it.
};

/// Those of the node itself, without its blocks.
std::vector<Write> writes_in_place(jit::Node* node);

/// The values in which a write may show, its target first.
std::vector<jit::Value*> values_changed_by(const Write& write);

/// The nodes that may write in place to a value or to what it holds, at any time and in no order.
std::vector<jit::Node*> writers_in_place(jit::Value* value);

}  // namespace cleave
