#pragma once

#include "transform/prune/trim.h"

namespace cleave {

/// The value that each submodule call returned, by the call's scope, for those values that survived pruning.
using CallResults = std::unordered_map<const jit::Scope*, const jit::Value*>;

/// Undoes inlining: the nodes of each call become a method of that module again, as tracing would make it, with the
/// values that they need as arguments and those that are still used as results. So the modules' paths go on naming
/// nodes. Only a method that returns just what its call did is a `forward`. Returns the graph of the root.
std::shared_ptr<jit::Graph> outline_calls(const Program& flat, const CallResults& results, const Trimmed& trimmed);

/// Adds a method to a module whose class is new.
jit::Function& add_method(const jit::Module& module, const std::string& name, const std::shared_ptr<jit::Graph>& graph);

}  // namespace cleave
