#pragma once

#include <cleave/plan.h>

#include "graph/devices.h"
#include "graph/placement.h"

/// From the names in a plan back to the planner's own terms.
namespace cleave {

/// The devices that a plan was made for.
Devices devices_of(const Plan& plan);

/// A plan's stages, in terms of a graph's tasks. Throws for a name that does not exist.
std::vector<Stage> stages_of(const Plan& plan, const TaskGraph& graph, const Devices& devices);

}  // namespace cleave
