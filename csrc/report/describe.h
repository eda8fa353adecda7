#pragma once

#include <cleave/plan.h>

#include "cost/memory.h"

namespace cleave {

/// The part of a plan that follows from a placement: its devices, stages, regions, transfers and reasons.
Plan describe(const TaskGraph& graph, const Devices& devices, const Placement& placement,
              const std::vector<Stage>& stages, const Footprint& footprint);

/// The devices that a plan was made for.
Devices devices_of(const Plan& plan);

/// A plan's stages, in terms of a graph's tasks. Throws for a name that does not exist.
std::vector<Stage> stages_of(const Plan& plan, const TaskGraph& graph, const Devices& devices);

}  // namespace cleave
