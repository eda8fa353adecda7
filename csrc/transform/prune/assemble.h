#pragma once

#include "transform/prune/outline.h"

namespace cleave {

/// The part of an inlined method that pruning keeps, as a graph of its own.
struct Extract {
  std::shared_ptr<jit::Graph> graph;
  CallResults results{};
};

/// Throws for a method whose inlined graph `assemble` could not make a module of.
void check_can_prune(const jit::Module& module, const jit::Function& method, jit::Graph& graph);

/// A module with the extract as its `forward`, and its own copy of just the attributes of `module` that the graph uses
/// or that are `reserved`. The graph is used up. `arguments` are those after `self`.
jit::Module assemble(const jit::Module& module, const Extract& extract, std::vector<c10::Argument> arguments,
                     const std::vector<std::string>& reserved);

}  // namespace cleave
