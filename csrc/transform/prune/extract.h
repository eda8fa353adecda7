#pragma once

#include "transform/prune/assemble.h"
#include "transform/prune/slice_context.h"

namespace cleave {

/// A new graph of what is kept, which takes `self` and the inputs, and returns the outputs. Without inputs, it takes
/// the original's arguments. An output that a kept node overwrites is copied first, and so is an input.
Extract extract(const SliceContext& context, const ItemSet& kept, const std::vector<Call>& calls);

}  // namespace cleave
