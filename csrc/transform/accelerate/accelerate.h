#pragma once

#include <cleave/cleave.h>

#include "frontend/analysis.h"

/// A plan as the `device_map` of Hugging Face's accelerate.
namespace cleave {

/// JSON with the `device_map` that puts each of the module's parameters and buffers where the plan has it, and the
/// devices' `max_memory`. An accelerator goes by its number. Throws for a plan that accelerate could not run.
/// `planned` is the analysis with the plan's groups fused, and `original` the one without.
std::string export_to_accelerate(const jit::Module& module, const Plan& plan, const Analysis& planned,
                                 const Analysis& original);

/// Throws if accelerate could not run a map from paths to devices, which are numbers or "cpu".
///
/// accelerate moves tensors only into a module that the map names. The code of a module above those gets its tensors
/// from wherever they were made, so a residual sum across a cut raises. The inputs go to the map's first accelerator,
/// which also computes for the modules on "cpu".
void check_accelerate_can_run(const Analysis& analysis,
                              const std::vector<std::pair<std::string, std::string>>& device_map);

}  // namespace cleave
