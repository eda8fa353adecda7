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

/// Gives a placement the homes that a plan lists, and all other weights those of their first users. Throws for a name
/// that does not exist.
void restore_homes(const Plan& plan, const TaskGraph& graph, const Devices& devices, Placement& placement);

/// Gives a placement the starts of a plan's fetches.
void restore_fetches(const Plan& plan, const TaskGraph& graph, Placement& placement);

}  // namespace cleave
