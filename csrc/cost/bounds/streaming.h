#pragma once

#include "cost/bounds/two_sides.h"
#include "cost/lowering.h"

/// The cut in two for plans that stream. Each offloaded weight is an item of its own, which is kept if it is resident.
/// Its copy is then a tensor that enters the kept side, and the two sides choose between streaming and the host.
namespace cleave {

/// How much of its own time, and of the link's time for its weights, each node pays off the host.
struct Overlap {
  IdVector<NodeId, double> work;
  IdVector<NodeId, double> link;
  /// If set, "resident" means present when this node ends, and only its working memory is sure to take room then.
  NodeId after = kNone<NodeId>;
  /// For throughput: the weight of the devices' mean busy time. The host's has the rest.
  double share = 1;
};

Overlap uniform_overlap(const Problem& problem, double work, double link);

/// The devices other than the host on which some node may run.
DeviceSet streaming_targets(const Lowering& lowering);

TwoSides streaming_sides(const Lowering& lowering, const Costs& costs, const Overlap& overlap,
                         Load Problem::Node::* which);

/// No plan beats this that offloads some of the lowering's weights. `known` is the value of some plan.
Seconds streaming_bound(const Lowering& lowering, const Costs& costs, Seconds known);

}  // namespace cleave
