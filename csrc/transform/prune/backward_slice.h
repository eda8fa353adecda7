#pragma once

#include "transform/prune/slice_context.h"

namespace cleave {

/// Chooses what stays: all that the outputs need, and the side effects up to the last output that need no other
/// weights, draws or arguments. `reserved` has the paths of attributes and modules that stay in any case.
/// Throws if the inputs do not give what the outputs need.
ItemSet backward_slice(const SliceContext& context, Places& places, const std::vector<std::string>& reserved);

}  // namespace cleave
