#pragma once

#include "graph/placement.h"

namespace cleave {

/// Throws unless the stages can run as they stand: each compute task is in exactly one, after all that it depends on
/// and beside all that it must stay with, each weight has a home that its users can work with, and no device is over
/// its memory. `memory` is empty for a graph that is not sized.
void verify(const TaskGraph& graph, const Devices& devices, const Placement& placement,
            const std::vector<Stage>& stages, const MemoryUses& memory);

}  // namespace cleave
