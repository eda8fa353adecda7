#pragma once

#include <cstdint>
#include <vector>

#include "graph/task_graph.h"

namespace cleave {

enum class Support : std::uint8_t {
  kNo,
  kYes,
  kEither,  ///< Needs no device. It joins the latest of the tasks that it depends on, so an unpack joins its producer.
};

/// Top-level tasks that run in a row.
struct Group {
  std::vector<TaskId> tasks;
  bool supported = false;
};

/// Puts supported tasks into as few acyclic groups as possible, independent branches included, in O(tasks + edges). The
/// groups are returned in running order, with the unsupported tasks in groups between them.
///
/// Each of `parts` is divided on its own, and one that is already `supported` is left whole.
///
/// A task's level is the most times that support changes on any path to it. No two supported tasks on such a path can
/// share a group, so the number of supported levels is the least possible.
std::vector<Group> group_supported(const TaskGraph& graph, const IdVector<TaskId, Support>& support,
                                   const std::vector<Group>& parts);

}  // namespace cleave
