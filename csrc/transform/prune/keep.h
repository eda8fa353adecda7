#pragma once

#include "transform/prune/study.h"

namespace cleave {

/// Chooses what stays: all that the outputs need, and the side effects up to the last output that need no other
/// weights, draws or arguments. `reserved` has the paths of attributes and modules that stay in any case.
/// Throws if the inputs do not give what the outputs need.
NeedSet choose_kept(const Study& study, Places& places, const std::vector<std::string>& reserved);

}  // namespace cleave
