#pragma once

#include "cost/problem.h"

namespace cleave {

/// For each node, the node of a smaller problem that it is part of. Their ids are in topological order too.
using Clusters = IdVector<NodeId, NodeId>;

/// A problem whose nodes are clusters of another's.
struct Coarsening {
  Problem problem;
  Clusters cluster;

  /// A solution of this problem, as one of the other.
  [[nodiscard]] Solution expand(const Solution& solution) const;
  /// A solution of the other problem, as one of this. Nothing if it parts a cluster.
  [[nodiscard]] std::optional<Solution> shrink(const Solution& solution) const;
};

Coarsening coarsen(const Problem& problem, Clusters cluster);

/// Joins each group whose first and last node are at most `span` ids apart with all that lies on paths between its
/// members, as one stage would have to. What no device could then take is left apart, and stays a group.
Coarsening coarsen_groups(const Problem& problem, std::size_t span);

/// Also joins what takes no time, has one neighbour and at most `size` bytes to that neighbour. Only memory can
/// make a cut there worth it, so these bytes are left out of `least`.
Coarsening coarsen_leaves(const Coarsening& groups, Bytes size);

}  // namespace cleave
