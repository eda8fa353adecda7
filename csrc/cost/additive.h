#pragma once

#include "graph/placement.h"

/// torch.fx's memory model, which frees nothing. A set of nodes needs each node's output, each weight and model input
/// that it reads (once), and any other outside tensor once for each reader. A node in a loop counts once.
namespace cleave {

/// Whether `value` is a weight or model input, which a set pays for once however many of its nodes read it.
bool is_held_once(const TaskGraph& graph, ValueId value);

/// For each step, whether the additive model counts it. Only the first execution of each operator counts.
std::vector<bool> counted_steps(const TaskGraph& graph);

/// The memory of each of `count` sets of tasks. A task or a weight whose set number is `count` or more is in none.
std::vector<MemoryUse> additive_sizes(const TaskGraph& graph, const IdVector<TaskId, std::size_t>& set_of,
                                      const IdVector<WeightId, std::size_t>& weight_set, std::size_t count);

MemoryUses additive_memory(const TaskGraph& graph, const Devices& devices, const Placement& placement);

}  // namespace cleave
