#pragma once

#include "cost/problem.h"

/// From devices and orders to stages.
namespace cleave {

/// Each stage's nodes, in the order of their ids.
Rows<StageId, NodeId> members_of(const Solution& solution);

/// The nodes, stage after stage.
std::vector<NodeId> run_order(const Solution& solution);

/// Runs the nodes in `order`, with a new stage wherever the device changes.
Solution stages_along(const std::vector<NodeId>& order, const NodeLabels& labels);

/// Runs the nodes in few stages: a device goes on for as long as any of its nodes is ready, and a device that can
/// run all of its nodes goes first. So each device has one stage, where that is possible. Nodes without a label are
/// left out, and none with a label may come after them. Labels need not be devices of the problem.
Solution stages_for(const Problem& problem, const NodeLabels& labels);

/// Renumbers stages that are in no order, so that they can run, and drops the empty ones. Nothing if they form a
/// cycle.
std::optional<Solution> in_running_order(const Problem& problem, Solution solution);

/// Joins the stages that follow one another on one device.
Solution joined(const Solution& solution);

}  // namespace cleave
