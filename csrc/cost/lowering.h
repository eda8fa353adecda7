#pragma once

#include "cost/problem.h"
#include "cost/time.h"
#include "graph/placement.h"

namespace cleave {

struct CostModel {
  Objective objective = Objective::kLatency;
  TimeModel time_model = TimeModel::kStages;
  Costs costs{};
  bool one_stage_each = false;  ///< No device but the overflow runs a second stage.
};

/// Turns a sized task graph into a Problem, and converts between Placements of the one and Solutions of the other.
///
/// Each operator is a node. Those inside an `If` or a `Loop` form a chain, as they keep their order, and their times
/// and tensors add up over the trips. A top-level task without operators only passes its dependencies on, unless it has
/// so many that it is cheaper as a node that costs nothing.
class Lowering {
 public:
  Lowering(const TaskGraph& graph, const Devices& devices, const CostModel& model,
           std::span<const TaskGraph> others = {}, Offloaded offloaded = {});

  const TaskGraph& graph;
  std::span<const TaskGraph> others;  ///< The same tasks, sized on other examples that must fit too.
  const Devices& devices;
  Offloaded offloaded;  ///< The problem leaves these weights out: they take no room, and are never sent.
  Problem problem;
  IdVector<NodeId, TaskId> task_of;
  IdVector<TaskId, NodeId> node_of;  ///< A top-level region has its last operator's. None for a task that is no node.

  [[nodiscard]] bool has_operators(NodeId node) const { return has_operators_[node]; }
  /// The nodes of a top-level task.
  [[nodiscard]] IdRange<NodeId> nodes_in(TaskId top) const;
  /// The node of an operator. None for any other task, and for none.
  [[nodiscard]] NodeId operator_node(TaskId task) const {
    return task != kNone<TaskId> && graph.tasks[task].kind == TaskKind::kCompute ? node_of[task] : kNone<NodeId>;
  }

  /// The placement that a solution stands for. Tasks run stage after stage, and within a stage in program order.
  [[nodiscard]] Placement raise(const Solution& solution) const;
  [[nodiscard]] Solution lower(const Placement& placement) const;

  /// Each device's exact peak memory over all the examples, which the nodes' loads only estimate.
  [[nodiscard]] DeviceBytes true_memory(const Solution& solution) const;
  /// Roughly what a call of `true_memory` costs, in the search's steps.
  [[nodiscard]] std::size_t true_memory_steps() const;

 private:
  std::vector<std::pair<NodeId, NodeId>> add_nodes();
  void add_groups(bool keeps_regions_whole);

  IdVector<NodeId, bool> has_operators_;
};

// The parts of the constructor, after the nodes exist.
void add_loads(Lowering& lowering);
void add_tensors_and_times(Lowering& lowering, const Costs& costs);

}  // namespace cleave
