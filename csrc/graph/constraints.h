#pragma once

#include <string>
#include <vector>

#include "graph/devices.h"
#include "graph/task_graph.h"

namespace cleave {

/// A reason why a task cannot go on some devices.
struct Restriction {
  TaskId task;
  DeviceSet allowed;
  std::string why;  ///< Completes "this node ...": "is pinned to gpu0".
};

/// For each task, the tasks that must share its device, as the id of the first of them.
IdVector<TaskId, TaskId> together_leaders(const TaskGraph& graph);

/// Sets each compute task's `allowed` to what its own restrictions leave, and those of all that it must stay with,
/// and its `restriction` to the reason. Throws if nothing is left, and names the constraints that conflict.
///
/// First, each view of a weight is kept with its first reader, if it can go wherever that can. A weight lives with
/// its first user, and would otherwise be sent on every call.
void restrict_tasks(TaskGraph& graph, const Devices& devices, std::vector<Restriction> restrictions);

}  // namespace cleave
