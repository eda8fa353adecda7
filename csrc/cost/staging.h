#pragma once

#include "cost/problem.h"

/// Builds and reorders the stages of a solution, once each node has a device (its label).
namespace cleave {

/// Each stage's nodes, in the order of their ids.
Rows<StageId, NodeId> members_of(const Solution& solution);

/// The nodes, stage after stage.
std::vector<NodeId> run_order(const Solution& solution);

/// Runs the nodes in `order`, with a new stage wherever the device changes.
Solution stages_along(const std::vector<NodeId>& order, const NodeLabels& labels);

/// Groups the nodes into few stages. A device keeps running while any of its nodes is ready, and one that can finish
/// all its nodes goes first, so each device gets one stage where possible. Unlabelled nodes are left out, and no
/// labelled node may depend on them. Labels need not be devices of the problem.
Solution stages_for(const Problem& problem, const NodeLabels& labels);

/// Renumbers the stages in topological order, and drops the empty ones. Nothing if they form a cycle.
std::optional<Solution> in_running_order(const Problem& problem, Solution solution);

/// Joins the stages that follow one another on one device.
Solution joined(const Solution& solution);

}  // namespace cleave
