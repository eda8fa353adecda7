#pragma once

#include <cleave/plan.h>

#include "graph/placement.h"

namespace cleave {

std::vector<std::string> names_of(const TaskGraph& graph, const std::vector<TaskId>& tasks);

/// The graph of stages: each with its devices, its size, and the tensors that enter and leave it.
std::vector<Plan::Stage> describe_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                                         const std::vector<Stage>& stages);

}  // namespace cleave
