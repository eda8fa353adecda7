#pragma once

#include <functional>
#include <map>

#include "graph/devices.h"
#include "graph/model.h"
#include "graph/options.h"
#include "partition/strategy.h"

/// The steps of `resolve`: from the names and texts in a config to constraints and costs on tasks.
namespace cleave {

/// Like `objection`, but `addmm` also needs support for `mm` and `add`, since the executor may run it as those two.
std::string_view objection_to_all_forms(const Device& device, const NodeInfo& node);

/// Calls `visit` on each operator in program order, once for each set of tensor shapes that it was seen with.
void for_each_node_info(const Model& model, const std::function<void(TaskId, const NodeInfo&)>& visit);

/// Writes a config's operator support, pins, `keep_together` and `device_map` into the sized graph. Throws for a name
/// that means nothing, for constraints that conflict, and for what `require_full_support` forbids.
void apply_restrictions(const Devices& devices, const PlanOptions& config, Model& model);

/// Confines each operator to the device that accelerate's map gives its weights, or else its module, unless existing
/// constraints forbid that device. Operators without an entry stay free. Throws for a path that the model lacks.
///
/// As in accelerate, `cpu` and `disk` offload weights, and the map's first accelerator runs their operators.
void follow_device_map(const Devices& devices, const PlanOptions& config, Model& model);

/// The part of `follow_device_map` that says which weights are offloaded.
void offload_as_mapped(const Devices& devices, const PlanOptions& config, TaskGraph& graph);

/// Each parses one key of the config, and throws with the valid choices if its value is unknown.
Objective objective_of(const PlanOptions& config);
MemoryModel memory_model_of(const PlanOptions& config);
TimeModel time_model_of(const PlanOptions& config);
Overflow overflow_of(const PlanOptions& config);
enum class ShardMode : std::uint8_t { kAuto, kAny, kOff };
ShardMode shard_mode_of(const PlanOptions& config);

/// Throws for a name that means nothing, and for a profile of another model or of other inputs.
StrategyOptions strategy_options(const PlanOptions& config, const Model& model, const Devices& devices);

}  // namespace cleave
