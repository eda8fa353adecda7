#pragma once

#include "partition/strategy.h"

/// One placement for several examples. `others` are the same tasks as `graph`, sized on the other examples.
namespace cleave {

/// `place` for `graph`, again and again with the room held back that the others turn out to need.
Placed place_for_all(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                     std::string_view strategy, const StrategyOptions& options);

}  // namespace cleave
