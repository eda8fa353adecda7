#pragma once

#include <cleave/plan.h>

#include <functional>

#include "cost/time.h"

namespace cleave {

/// Each node with its reason, as a plan groups them. `why` is asked for every task that has an operator's name.
std::vector<Plan::Reason> group_reasons(const TaskGraph& graph, const std::function<std::string(TaskId)>& why);

/// The part of a plan that follows from a placement: its devices, stages, regions, transfers, nodes and reasons.
Plan describe(const TaskGraph& graph, const Devices& devices, const Placement& placement,
              const std::vector<Stage>& stages, const ExactMemory& used, const Costs& costs = {});

}  // namespace cleave
