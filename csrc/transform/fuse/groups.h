#pragma once

#include "transform/fuse/members.h"

namespace cleave {

/// The tasks of one block in an order in which they can run, with those of a group together. Others stand alone.
using Grouping = std::vector<std::vector<TaskId>>;

/// Joins each member with those whose results it takes, if they have its shape. No task outside a group comes both
/// after one of its members and before another: not for data, nor for a write, a side effect or a draw.
Grouping group_block(const TaskGraph& graph, const std::vector<TaskId>& block, const Members& members);

}  // namespace cleave
