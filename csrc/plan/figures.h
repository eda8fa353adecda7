#pragma once

#include <cleave/plan.h>

#include "cost/time.h"

namespace cleave {

/// Each compute task's time, weights, output and memory, in the order in which they run.
std::vector<Plan::Node> describe_nodes(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                                       const Costs& costs);

/// The wires that differ from the nominal ones.
std::vector<Link> describe_links(const Devices& devices, const Costs& costs);

}  // namespace cleave
