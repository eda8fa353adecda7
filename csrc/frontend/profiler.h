#pragma once

#include <cleave/config.h>

#include <vector>

#include "frontend/analysis.h"

namespace cleave {

/// Times each operator of the analysed methods on each of the config's devices, and the transfers between those.
Profile measure_profile(const Analysis& analysis, const std::vector<Inputs>& examples, const Config& config);

}  // namespace cleave
