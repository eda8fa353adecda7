#pragma once

#include "transform/prune/study.h"

/// The checks that new inputs can stand in for the values that they are named after.
namespace cleave {

/// Throws if any of `missing` is kept, and names the values that would have to be inputs too.
void refuse_missing(const Study& study, const NeedSet& kept, std::vector<NeedId> missing, Places& places);

/// Throws if a write after a cut would have shown on its other side. An argument has memory of its own.
void refuse_shared_memory(const Study& study, const NeedSet& kept, Places& places);

}  // namespace cleave
