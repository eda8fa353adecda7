#pragma once

#include "ir/program.h"

namespace cleave {

/// Some nodes of one block, as a graph of their own.
struct Outline {
  std::shared_ptr<jit::Graph> graph;
  std::vector<jit::Value*> arguments;  ///< The outer values that its inputs stand for. It has literals of its own.
};

/// The nodes' outputs that are used by others.
std::vector<jit::Value*> results_of(const std::vector<jit::Node*>& nodes);

/// Copies the nodes. The new graph's outputs are `results`.
Outline copy_out(const std::vector<jit::Node*>& nodes, const std::vector<jit::Value*>& results);

}  // namespace cleave
