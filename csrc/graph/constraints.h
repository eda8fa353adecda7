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

/// For each task, its leader: the first of the tasks that must share a device with it, which may be itself.
IdVector<TaskId, TaskId> together_leaders(const TaskGraph& graph);

/// Sets each compute task's `allowed` to the devices that satisfy its own restrictions and those of every task that it
/// must stay with, and its `restriction` to the reason. If none is left, throws and names the conflicting constraints.
///
/// It first ties each view of a weight to the view's first reader, if the view may go wherever the reader may. The view
/// is often the weight's first user and so decides its home; apart, the weight would be sent on every call. For the
/// same reason it ties the readers of a shard, as those of a table and its tied head, if they may go to the same
/// devices.
void restrict_tasks(TaskGraph& graph, const Devices& devices, std::vector<Restriction> restrictions);

}  // namespace cleave
