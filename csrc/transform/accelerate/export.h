#pragma once

#include <cleave/cleave.h>

#include "frontend/analysis.h"

namespace cleave {

/// JSON with the `device_map` that puts each of the module's parameters and buffers where the plan has it, and the
/// devices' `max_memory`. An accelerator goes by its number. Throws for a plan that accelerate could not run.
/// `planned` is the analysis with the plan's groups fused, and `original` the one without.
std::string export_to_accelerate(const jit::Module& module, const Plan& plan, const Analysis& planned,
                                 const Analysis& original);

}  // namespace cleave
