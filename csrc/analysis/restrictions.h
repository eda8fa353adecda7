#pragma once

#include <cleave/config.h>

#include "analysis/sizing.h"
#include "core/devices.h"

namespace cleave {

/// Calls `visit` on each description of each operator, in program order.
void for_each_node_info(const Analysis& analysis, const SizedGraph& sized,
                        const std::function<void(TaskId, const NodeInfo&)>& visit);

/// Writes a config's operator support, pins and `keep_together` into the sized graph. Throws for a name that means
/// nothing, for constraints that conflict, and for what `require_full_support` forbids.
void apply_restrictions(const Analysis& analysis, const Devices& devices, const Config& config, SizedGraph& sized);

}  // namespace cleave
