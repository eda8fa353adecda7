#pragma once

#include <cleave/cleave.h>

namespace cleave {

/// JSON with the `device_map` that puts each of the module's parameters and buffers where the plan has it, and the
/// devices' `max_memory`. An accelerator goes by its number. Throws for a plan that accelerate could not run.
std::string to_accelerate(const torch::jit::Module& module, const Plan& plan);

}  // namespace cleave
