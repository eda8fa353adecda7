#pragma once

#include <cleave/plan.h>

#include "plan/stage_run.h"

namespace cleave {

/// Trace events as JSON: one process for the predicted schedule, one for the runs if there are any, and in each a
/// thread for each device.
std::string trace_of(const Plan& plan, const std::vector<StageRun>& runs);

}  // namespace cleave
