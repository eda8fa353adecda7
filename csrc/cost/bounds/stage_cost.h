#pragma once

#include "cost/bounds/min_cut.h"
#include "cost/problem.h"

namespace cleave {

/// A node's position relative to a path. A stage that holds exactly the path's nodes [first, last] must hold every node
/// between two of them, and no ancestor of an earlier path node or descendant of a later one.
struct PathPosition {
  int follows = -1;  ///< The index of the last path node that is this node or its ancestor, or -1.
  int precedes = 0;  ///< The index of the first that is this node or its descendant, or the path's length.
};

IdVector<NodeId, PathPosition> path_positions(const Problem& problem, const std::vector<NodeId>& path);

/// The least time for which a device is busy with a stage that holds a given interval of a path.
class StageCost {
 public:
  StageCost(const Problem& problem, const IdVector<NodeId, PathPosition>& positions, std::size_t length);

  /// A minimum cut picks which nodes off the path join the stage. If they exceed the device's memory, each byte is
  /// given a price (Lagrangian relaxation). Returns kForever if no such stage exists.
  Seconds least(int first, int last, DeviceId device, std::size_t& steps);

 private:
  struct Cut {
    Seconds cost = 0;  ///< The stage's time, plus the byte price times `over`, its bytes beyond the capacity.
    double over = 0;
  };

  Cut cut_at(double byte_price, std::size_t& steps);
  [[nodiscard]] std::span<const NodeId> with_group(const NodeId& node) const;
  [[nodiscard]] bool is_barred(NodeId node) const;
  MinCut::Vertex vertex(NodeId node);
  void add_tensor(TensorId id);
  void add_convexity(NodeId node);

  const Problem& problem_;
  const IdVector<NodeId, PathPosition>& positions_;
  Rows<std::size_t, NodeId> by_precedes_;
  int first_ = 0;
  int last_ = 0;
  DeviceId device_{};
  LinkCost link_cost_;

  MinCut network_;
  std::uint32_t round_ = 0;
  IdVector<NodeId, std::pair<std::uint32_t, MinCut::Vertex>> vertices_;  ///< Stale unless `first` is `round_`.
  IdVector<TensorId, std::uint32_t> added_;
  std::vector<NodeId> members_;  ///< The nodes that are in the stage, or may be.
};

}  // namespace cleave
