#pragma once

#include "cost/problem.h"

namespace cleave {

/// For each node, the node of the coarser problem that contains it. Coarse ids are in topological order too.
using Clusters = IdVector<NodeId, NodeId>;

/// A smaller problem, each of whose nodes is a cluster of the original problem's nodes.
struct Coarsening {
  Problem problem;
  Clusters cluster;

  /// Converts a solution of the coarse problem to one of the original.
  [[nodiscard]] Solution expand(const Solution& solution) const;
  /// Converts a solution of the original to a coarse one. Nothing if it puts one cluster's nodes in different stages.
  [[nodiscard]] std::optional<Solution> shrink(const Solution& solution) const;
};

Coarsening coarsen(const Problem& problem, Clusters cluster);

/// Merges each group whose first and last node are at most `span` ids apart into one node, with every node on a path
/// between its members. A cluster that no device could take is left unmerged, and its group remains.
Coarsening coarsen_groups(const Problem& problem, std::size_t span);

/// Further merges each node that takes no time, has one neighbour and has at most `size` bytes into that neighbour.
/// Lack of memory could still force a cut there, so its bytes are left out of `least` to keep the bounds valid.
Coarsening coarsen_leaves(const Coarsening& groups, Bytes size);

}  // namespace cleave
