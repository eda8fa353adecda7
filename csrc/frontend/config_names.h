#pragma once

#include "graph/devices.h"
#include "graph/options.h"
#include "graph/task_graph.h"

namespace cleave {

/// Throws, with the nearest names, for an operator or a dtype in a config that neither the model nor LibTorch has.
void check_names(const TaskGraph& graph, const PlanOptions& config);

}  // namespace cleave
