#pragma once

#include "partition/search/incremental_evaluator.h"
#include "partition/search/relabel.h"

namespace cleave {

/// Each node's device, for a fixed order of the nodes, with the costs kept up to date as if stages never overlapped.
/// A trial is a series of moves that ends with `keep` or `undo`.
///
/// The score's excess is a forecast: the exact memory at the last `measure`, plus the change in the estimate since.
class Labelling {
 public:
  Labelling(const Problem& problem, const Solution& start, const TrueMemory& memory);

  [[nodiscard]] const std::vector<NodeId>& order() const { return order_; }
  [[nodiscard]] std::size_t position(NodeId node) const { return position_[node]; }
  [[nodiscard]] DeviceId device(NodeId node) const { return labels_[node]; }
  [[nodiscard]] DeviceId device_at(std::size_t position) const { return labels_[order_[position]]; }
  [[nodiscard]] std::size_t stages() const { return stages_; }
  [[nodiscard]] std::size_t steps() const { return steps_ + evaluator_.steps(); }
  [[nodiscard]] Solution solution() const;
  /// The nodes that the present trial has moved, each with its former device.
  [[nodiscard]] std::span<const std::pair<NodeId, DeviceId>> moved() const { return moved_; }

  /// Moves the nodes that may go to `to`, each with its group. Returns whether any did.
  bool move(std::span<const NodeId> nodes, DeviceId to);
  IncrementalEvaluator::Score score() { return evaluator_.score(); }
  /// Asks for the exact memory. Returns whether it fits.
  bool measure();
  void keep();
  void undo();

 private:
  void set_label(NodeId node, DeviceId to);

  Problem serial_;
  const TrueMemory& memory_;
  std::vector<NodeId> order_;
  IdVector<NodeId, std::size_t> position_;
  NodeLabels labels_;
  std::size_t stages_ = 1;
  DeviceBytes room_;  ///< What the estimate may reach on each device.
  DeviceBytes kept_room_;
  IncrementalEvaluator evaluator_;  ///< It has one stage for each device in use.
  std::vector<std::pair<NodeId, DeviceId>> moved_;
  std::vector<NodeId> moving_;
  std::size_t steps_ = 0;
};

}  // namespace cleave
