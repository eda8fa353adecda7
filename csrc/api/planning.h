#pragma once

#include <cleave/cleave.h>

#include "analysis/sizing.h"
#include "transform/rewrite.h"

/// The steps behind the public functions.
namespace cleave {

/// Throws for whatever is wrong with a config on any machine and for any model.
void check_config(const Config& config);

struct Planned {
  Plan plan;
  Analysis analysis;  ///< Of the program as the plan has it, with its groups fused.
  Labels labels;
};

/// Sizes, places and verifies. There is one example for each analysed method. Fusing uses an analysis up, so with
/// `fuse` it may ask for several.
Planned plan_analysed(const std::function<Analysis()>& analyse, const std::vector<Inputs>& examples,
                      const Config& config);

/// A plan in terms of an analysis, verified. With `needs_devices`, its devices must be present.
Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices);

/// Whether a graph is, or holds, the work of an earlier split, with its calls inlined or not.
bool is_split(jit::Graph& graph);

/// The methods that a call asks for, each with its example bound to its arguments.
std::vector<Method> requested_methods(const jit::Module& module, const Inputs& example, const Config& config);

Analysis analyze_methods(const jit::Module& module, const std::vector<std::string>& methods, bool move_random_ops);

/// `apply`, with the choice of how weights get to their devices.
jit::Module apply_plan(const jit::Module& module, const Plan& plan, Relocation relocation);

}  // namespace cleave
