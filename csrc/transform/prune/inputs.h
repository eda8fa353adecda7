#pragma once

#include "transform/prune/slice_context.h"

/// The checks that new inputs can stand in for the values that they are named after.
namespace cleave {

/// Throws if any of `missing` is kept, and names the values that would have to be inputs too.
void refuse_missing(const SliceContext& context, const ItemSet& kept, std::vector<ItemId> missing, Places& places);

/// Throws if a write after a cut would have shown on its other side. An argument has memory of its own.
void refuse_shared_memory(const SliceContext& context, const ItemSet& kept, Places& places);

}  // namespace cleave
