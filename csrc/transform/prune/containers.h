#pragma once

#include <map>

#include "ir/program.h"

namespace cleave {

/// Reads that are sure to fail, each with the keys or indices that its container has.
using Misses = std::map<const jit::Node*, std::vector<std::string>>;

/// Gives the users of an element the value that was put there, so that they do not need the container's other
/// elements. That is done for tuples, and for lists and dicts whose contents are plain to see at every read.
/// No node is removed.
Misses see_through_containers(jit::Graph& graph);

}  // namespace cleave
