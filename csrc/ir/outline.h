#pragma once

#include "ir/program.h"

namespace cleave {

/// Some nodes of one block, as a graph of their own.
struct Outline {
  std::shared_ptr<jit::Graph> graph;
  std::vector<jit::Value*> arguments;  ///< The outer value for each input. Literals are copied in instead.
};

/// The outputs of `nodes` that are used outside them.
std::vector<jit::Value*> results_of(const std::vector<jit::Node*>& nodes);

/// Copies the nodes into a new graph, whose outputs are the copies of `results`.
Outline copy_out(const std::vector<jit::Node*>& nodes, const std::vector<jit::Value*>& results);

}  // namespace cleave
