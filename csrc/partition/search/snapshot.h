#pragma once

#include "partition/search/incremental_evaluator.h"
#include "partition/search/node_bag.h"

namespace cleave {

/// A saved solution of an incremental evaluator. Saving copies only the nodes that have moved since the last save.
class Snapshot {
 public:
  explicit Snapshot(const Solution& start) : saved_(start), unsaved_(start.stage.size()) {}

  [[nodiscard]] Seconds value() const { return value_; }
  void note_move(NodeId node) { unsaved_.add(node); }

  void save(const IncrementalEvaluator& evaluator, Seconds value) {
    value_ = value;
    order_ = evaluator.order();
    saved_.device = evaluator.solution().device;
    for (const NodeId node : unsaved_.items()) {
      saved_.stage[node] = evaluator.solution().stage[node];
    }
    unsaved_.clear();
  }

  /// The saved solution, with its stages renumbered in running order. Nothing if `save` was never called.
  [[nodiscard]] std::optional<Solution> solution() const {
    if (value_ == kForever) {
      return std::nullopt;
    }
    Solution result{saved_.stage, {}};
    IdVector<StageId, StageId> renamed(saved_.device.size());
    for (const StageId stage : order_) {
      renamed[stage] = result.device.add(saved_.device[stage]);
    }
    for (StageId& stage : result.stage) {
      stage = renamed[stage];
    }
    return result;
  }

 private:
  Seconds value_ = kForever;
  Solution saved_;
  std::vector<StageId> order_;
  NodeBag unsaved_;
};

}  // namespace cleave
