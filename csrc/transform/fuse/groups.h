#pragma once

#include "transform/fuse/members.h"

namespace cleave {

/// Sets of tasks, each in program order.
using Groups = std::vector<std::vector<TaskId>>;

/// Chooses the groups to fuse: each member joins those whose results it takes, if they have its shape. No task outside
/// a group comes both after one of its members and before another: not for data, nor for a write, a side effect or a
/// draw. With `lone_ops`, an elementwise member that joins nothing is a group of its own.
Groups choose_groups(const TaskGraph& graph, const Members& members, bool lone_ops);

/// A block's tasks in an order in which they can run, and in which each given group is one entry. Every other task is
/// an entry of its own. A group comes out in pieces if it cannot run as one. `group_of` is -1 for a task in no group.
Groups gather_groups(const TaskGraph& graph, const std::vector<TaskId>& block, const IdVector<TaskId, int>& group_of);

}  // namespace cleave
