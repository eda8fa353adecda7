#pragma once

#include <vector>

#include "cost/memory.h"

namespace cleave {

/// Top-level tasks that a strategy places as one.
struct Unit {
  std::vector<TaskId> tasks;
  DeviceSet allowed = DeviceSet().set();  ///< Operators inside a region do not narrow it: they fall back singly.
  Bytes weights = 0;
  Bytes activations = 0;  ///< The most that any one of its tasks needs beside weights.
};

inline constexpr std::size_t kNoUnit = SIZE_MAX;

struct Units {
  std::vector<Unit> all;
  IdVector<TaskId, std::size_t> of;  ///< Each task's index in `all`, or kNoUnit if it has no free operator to place.
};

/// Whether a task is an operator that some device other than the overflow may take.
bool is_free(const Task& task, const Devices& devices);

/// Joins the top-level tasks that must share a device. With `join_tied`, a task also joins the first user of a weight
/// that it reads, if sending the weight would cost more than sending the task's own tensors.
Units find_units(const TaskGraph& graph, const Devices& devices, const IdVector<TaskId, TaskMemory>& needs,
                 bool join_tied);

}  // namespace cleave
