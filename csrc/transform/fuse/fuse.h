#pragma once

#include <cleave/fuse.h>

#include "analysis/sizing.h"

namespace cleave {

/// Replaces each group in the analysed methods' graphs with one operator. The analysis is then out of date.
std::vector<FusedGroup> fuse_graphs(const Analysis& analysis, const SizedGraph& sized, bool lone_ops);

/// Whether an operator, by its name, is such a group.
bool is_fused(std::string_view op);

}  // namespace cleave
