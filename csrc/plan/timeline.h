#pragma once

#include <cleave/plan.h>

#include <vector>

#include "graph/placement.h"

namespace cleave {

/// Gives the plan's stages their `time`, from its nodes and transfers, and their `start`, by the schedule that the
/// search uses. A stage pays for the transfers that it receives, and for the results that it sends to the caller.
void schedule_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                     const std::vector<Stage>& stages, Plan& plan);

}  // namespace cleave
