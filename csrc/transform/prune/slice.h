#pragma once

#include "transform/prune/assemble.h"
#include "transform/prune/slice_context.h"

/// The steps from a program with slicing criteria to the part of it that pruning keeps.
namespace cleave {

/// Chooses what stays: all that the outputs need, and the side effects up to the last output that need no other
/// weights, draws or arguments. `reserved` has the paths of attributes and modules that stay in any case.
/// Throws if the inputs do not give what the outputs need.
ItemSet backward_slice(const SliceContext& context, Places& places, const std::vector<std::string>& reserved);

/// Throws if any of `missing` is kept, and names the values that would have to be inputs too.
void refuse_missing(const SliceContext& context, const ItemSet& kept, std::vector<ItemId> missing, Places& places);

/// Throws if an input may alias another value and either is written after the cut: as an argument, it aliases nothing.
void refuse_shared_memory(const SliceContext& context, const ItemSet& kept, Places& places);

/// A new graph of what is kept, which takes `self` and the inputs, and returns the outputs. Without inputs, it takes
/// the original's arguments. An output that a kept node overwrites is copied first, and so is an input.
Extract extract(const SliceContext& context, const ItemSet& kept, const std::vector<Call>& calls);

}  // namespace cleave
