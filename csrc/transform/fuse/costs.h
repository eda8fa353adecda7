#pragma once

#include "planner/rewrites.h"
#include "transform/fuse/fuse.h"

namespace cleave {

/// Adds to a fused model what sizing does not see. Off the host, a group runs its original operators, and so takes
/// their memory and their traffic. On the host, a layer packs its weights and is quicker, a kept group holds its
/// results, and the arena holds its pages.
void add_costs_of_groups(const Model& original, const std::vector<AppliedGroup>& groups, Rewritten& fused);

}  // namespace cleave
