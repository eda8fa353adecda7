#pragma once

#include "cost/problem.h"
#include "cost/time.h"
#include "graph/placement.h"

namespace cleave {

struct CostModel {
  Objective objective = Objective::kLatency;
  TimeModel time_model = TimeModel::kStages;
  Costs costs{};
};

/// Turns a sized task graph into a Problem, and converts between Placements of the one and Solutions of the other.
///
/// Each top-level task with operators is a node. An `If` or a `Loop` is one node, and its operators fall back one by
/// one where its device lacks them. A task without operators only passes its dependencies on, unless it has so many
/// that it is cheaper as a node that costs nothing.
class Lowering {
 public:
  Lowering(const TaskGraph& graph, const Devices& devices, const CostModel& model);

  const TaskGraph& graph;
  const Devices& devices;
  Problem problem;
  IdVector<NodeId, TaskId> task_of;
  IdVector<TaskId, NodeId> node_of;  ///< A region's descendants have its node. None for a task that is no node.

  [[nodiscard]] bool has_operators(NodeId node) const { return has_operators_[node]; }

  /// The placement that a solution stands for. Tasks run stage after stage, and within a stage in program order.
  [[nodiscard]] Placement raise(const Solution& solution) const;
  [[nodiscard]] Solution lower(const Placement& placement) const;

  /// Each device's exact peak memory, which the nodes' loads only estimate.
  [[nodiscard]] DeviceBytes true_memory(const Solution& solution) const;

 private:
  std::vector<std::pair<NodeId, NodeId>> add_nodes();
  void add_groups();

  IdVector<NodeId, bool> has_operators_;
};

// The parts of the constructor, after the nodes exist.
void add_loads(Lowering& lowering);
void add_tensors_and_times(Lowering& lowering, const Costs& costs);

}  // namespace cleave
