#pragma once

#include "transform/fuse/members.h"

namespace cleave {

/// Makes members of the layers in a method, each with the longest chain that it can have. `members` has the elementwise
/// and the kept ones. Those that may get a turned image become worth a group, as only a group can take one.
void mark_layers(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
                 Members& members);

}  // namespace cleave
