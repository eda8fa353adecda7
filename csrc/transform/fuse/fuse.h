#pragma once

#include "transform/fuse/members.h"

namespace cleave {

/// A group that has become one node.
struct AppliedGroup {
  FusedGroup group;
  std::vector<TaskId> tasks;
  Bytes inner_bytes = 0;  ///< The most that its original operators hold at once, beyond its results.
};

/// Replaces each group in the analysed methods' graphs with one operator. All other nodes keep their names. The
/// analysis is then out of date.
std::vector<AppliedGroup> fuse_graphs(Analysis& analysis, const Members& members, bool lone_ops);

}  // namespace cleave
