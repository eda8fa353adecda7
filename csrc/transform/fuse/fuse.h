#pragma once

#include "transform/fuse/groups.h"

namespace cleave {

/// A group that has become one node.
struct AppliedGroup {
  FusedGroup group;
  std::vector<TaskId> tasks;
  Bytes inner_bytes = 0;  ///< The most that its original operators hold at once, beyond its results.
};

struct AppliedGroups {
  std::vector<AppliedGroup> groups;
  /// For each node of the new graphs, the tasks of the analysis that it stands for.
  std::unordered_map<const jit::Node*, std::vector<TaskId>> origins;
};

/// Replaces each group in the analysed methods' graphs with one operator. All other nodes keep their names. The
/// analysis is then out of date. `sized` gives the groups' figures, and may be null where those are not wanted.
AppliedGroups apply_groups(Analysis& analysis, const Groups& groups, const Model* sized);

}  // namespace cleave
