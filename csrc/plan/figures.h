#pragma once

#include <cleave/plan.h>

#include "cost/time.h"

namespace cleave {

/// Each compute task's time, weights, output and memory, in the order in which they run.
std::vector<Plan::Node> describe_nodes(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                                       const Costs& costs);

/// The wires that differ from the nominal ones.
std::vector<Link> describe_links(const Devices& devices, const Costs& costs);

/// Gives the stages their `time` and `start`, from the plan's nodes and transfers. One thread starts them in order,
/// and each then waits for its inputs and for its device.
void schedule_stages(Plan& plan);

}  // namespace cleave
