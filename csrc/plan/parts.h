#pragma once

#include <cleave/plan.h>

#include <vector>

#include "cost/time.h"
#include "graph/model.h"
#include "graph/placement.h"

/// The parts of a plan, for `build_plan`.
namespace cleave {

std::vector<std::string> names_of(const TaskGraph& graph, const std::vector<TaskId>& tasks);

/// The graph of stages: each with its devices, its size, and the tensors that enter and leave it.
std::vector<Plan::Stage> describe_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                                         const std::vector<Stage>& stages);

/// Each compute task's time, weights, output and memory, in the order in which they run.
std::vector<Plan::Node> describe_nodes(const Model& model, const Devices& devices, const Placement& placement,
                                       const Costs& costs);

/// The links whose cost, in either direction, differs from the default.
std::vector<Link> describe_links(const Devices& devices, const Costs& costs);

/// Gives the plan's stages their `time`, from its nodes and transfers, and their `start`, by the schedule that the
/// search uses. A stage pays for the transfers that it receives, and for the results that it sends to the caller.
void schedule_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                     const std::vector<Stage>& stages, Plan& plan);

}  // namespace cleave
