#pragma once

#include "frontend/analysis.h"

namespace cleave {

/// Throws if accelerate could not run a map from paths to devices, which are numbers or "cpu".
///
/// accelerate moves tensors only into a module that the map names. The code of a module above those gets its tensors
/// from wherever they were made, so a residual sum across a cut raises. The inputs go to the map's first accelerator,
/// which also computes for the modules on "cpu".
void check_accelerate_can_run(const Analysis& analysis,
                              const std::vector<std::pair<std::string, std::string>>& device_map);

}  // namespace cleave
