#pragma once

#include <cleave/basic_config.h>
#include <cleave/inputs.h>

#include <vector>

namespace cleave {

/// What to plan for.
using Config = BasicConfig<std::vector<Method>>;

}  // namespace cleave
