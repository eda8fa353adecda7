#pragma once

#include "cost/lowering.h"
#include "partition/search/relabel.h"

namespace cleave {

/// The nodes of each module at any depth, and of each top-level region.
MoveUnits modules_and_regions(const Lowering& lowering);

}  // namespace cleave
