#pragma once

#include "graph/placement.h"

/// torch.fx's accounting. Nothing is ever freed: a set of nodes takes the output of each, each weight and model input
/// that it reads once, and any other tensor from outside the set once for each node that reads it. A node in a loop
/// counts once.
namespace cleave {

/// Whether a tensor from outside counts once for a set, and not for each reader.
bool is_held_once(const TaskGraph& graph, ValueId value);

/// The steps that count: the first of each operator.
std::vector<bool> counted_steps(const TaskGraph& graph);

/// The size of each of `count` sets. A task or a weight whose set is `count` or more is in none.
std::vector<MemoryUse> additive_sizes(const TaskGraph& graph, const IdVector<TaskId, std::size_t>& set_of,
                                      const IdVector<WeightId, std::size_t>& weight_set, std::size_t count);

MemoryUses additive_memory(const TaskGraph& graph, const Devices& devices, const Placement& placement);

}  // namespace cleave
