#pragma once

#include <span>

#include "cost/memory_estimate.h"
#include "cost/problem.h"
#include "cost/schedule.h"

namespace cleave {

/// Keeps a solution's costs up to date while nodes move, in time proportional to the moved nodes' edges. A trial is a
/// series of moves that ends with `keep` or `undo`. Stages keep their ids, so `order` says in which order they run.
class IncrementalEvaluator {
 public:
  struct Score {
    Seconds value = 0;
    Seconds smooth = 0;  ///< Close to `value`, but also rewards less work off the critical path or busiest device.
    Bytes excess = 0;    ///< Memory over the room, summed over the devices.
  };

  IncrementalEvaluator(const Problem& problem, const DeviceBytes& room, const Solution& start);

  [[nodiscard]] const Solution& solution() const { return solution_; }
  [[nodiscard]] const std::vector<StageId>& order() const { return order_; }
  [[nodiscard]] std::size_t rank(StageId stage) const { return stages_[stage].rank; }
  [[nodiscard]] std::size_t nodes_on(DeviceId device) const { return devices_[device].nodes; }
  [[nodiscard]] Bytes memory_on(DeviceId device) const { return devices_[device].memory.bytes(); }
  [[nodiscard]] std::size_t filled_stages() const { return filled_; }
  /// The effort spent so far, which counts against the search's step budget.
  [[nodiscard]] std::size_t steps() const { return steps_; }

  /// Inserts an empty stage at position `rank` of the order. It is dropped if it is still empty when the trial ends.
  StageId open(std::size_t rank, DeviceId device);
  /// Moves nodes from other stages to `to`. The caller must keep the dependencies in order, and obey `obeys_rules`.
  void move(std::span<const NodeId> nodes, StageId to);
  /// Swaps the stages at `rank` and `rank + 1` if they are independent, or returns false. Call it again to undo it.
  bool swap_stages(std::size_t rank);

  Score score();
  void keep();
  void undo();

 private:
  struct Stage {
    std::size_t rank = 0;
    std::size_t nodes = 0;
    Seconds busy = 0;
    Seconds done = 0;
    std::vector<std::pair<StageId, int>> sources{};  ///< Stages that feed it, with edge counts.
  };

  struct Device {
    std::size_t nodes = 0;
    Seconds busy = 0;
    MemoryEstimate memory;
  };

  void charge_tensor(TensorId tensor, int sign);
  void count_node(NodeId node, int sign);
  void count_edge(StageId from, StageId to, int sign);
  void relabel(NodeId node, StageId to);
  void drop_empty_stages();
  void renumber();
  Seconds latency();

  const Problem& problem_;
  const DeviceBytes& room_;
  bool serial_;
  bool overlaps_;  ///< Whether the value depends on the edges between stages.
  Solution solution_;
  IdVector<StageId, Stage> stages_;
  IdVector<DeviceId, Device> devices_;
  std::vector<StageId> order_;
  std::vector<StageId> spare_;
  std::size_t filled_ = 0;
  std::size_t steps_ = 0;

  Schedule schedule_;
  IdVector<TensorId, bool> marked_;
  std::vector<TensorId> affected_;
  std::vector<std::pair<NodeId, StageId>> moved_;  ///< For `undo`: each node that moved, with its former stage.
  std::vector<std::pair<StageId, Seconds>> paid_;  ///< For `undo`: each change to a stage's transfer time.
};

}  // namespace cleave
