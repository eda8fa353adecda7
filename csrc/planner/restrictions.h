#pragma once

#include "graph/devices.h"
#include "graph/model.h"
#include "graph/options.h"

#include <functional>

namespace cleave {

/// `objection`, which also asks for `mm` and `add` in place of `addmm`, as the executor runs it so.
std::string_view objection_to_all_forms(const Device& device, const NodeInfo& node);

/// Calls `visit` on each description of each operator, in program order.
void for_each_node_info(const Model& model, const std::function<void(TaskId, const NodeInfo&)>& visit);

/// Writes a config's operator support, pins, `keep_together` and `device_map` into the sized graph. Throws for a name
/// that means nothing, for constraints that conflict, and for what `require_full_support` forbids.
void apply_restrictions(const Devices& devices, const PlanOptions& config, Model& model);

}  // namespace cleave
