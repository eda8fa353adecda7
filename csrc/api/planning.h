#pragma once

#include <cleave/cleave.h>

#include "analysis/sizing.h"
#include "transform/relocate.h"

/// The steps behind the public functions.
namespace cleave {

/// The methods that a call asks for, each with its example bound to its arguments.
std::vector<Method> requested_methods(const jit::Module& module, const Inputs& example, const Config& config);

Analysis analyze_methods(const jit::Module& module, const std::vector<std::string>& methods, bool move_random_ops);

/// `apply`, with the choice of how weights get to their devices.
jit::Module apply_plan(const jit::Module& module, const Plan& plan, Relocation relocation);

}  // namespace cleave
