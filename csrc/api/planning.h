#pragma once

#include <cleave/cleave.h>

#include "frontend/examples.h"
#include "frontend/sizing.h"
#include "planner/planner.h"
#include "transform/split/rewrite.h"

/// The steps behind the public functions.
namespace cleave {

/// Throws for whatever is wrong with a config on any machine and for any model.
void check_config(const Config& config);

struct Planned {
  Plan plan;
  Analysis analysis;  ///< Of the program as the plan has it, with its cuts made and its groups fused.
};

/// Like `plan`, but also returns the analysis, so that applying the plan need not repeat it.
Planned plan_module(const jit::Module& module, const Inputs& example, const Config& config);

/// Whether a plan's figures are those of this model: nobody has edited it, and the model has the same constants.
bool is_up_to_date(const Plan& plan, const Analysis& analysis);

/// Revises a plan that was loaded or edited, and analyses the module for it.
Planned adopt_plan(const jit::Module& module, const Plan& plan);

/// Sizes the analysed methods, and plans them. A rewrite edits an analysis, so `analyse` may be called several times.
Planned plan_analysed(const std::function<Analysis()>& analyse, const Examples& examples, const Config& config);

/// Whether a graph comes from a split module, or from a module that holds one, with its calls inlined or not.
bool is_split(jit::Graph& graph);

/// The analysis that a plan was made from, before any rewrite. Throws if it is for another model.
Analysis analyze_as_planned(const jit::Module& module, const Plan& plan);

Analysis analyze_methods(const jit::Module& module, const std::vector<std::string>& methods,
                         const AnalysisOptions& options = {}, const std::vector<Plan::Example>& outlines = {});

/// `apply`, with the choice of how weights get to their devices.
jit::Module apply_plan(const jit::Module& module, const Plan& plan, Analysis analysis, Relocation relocation);

/// JSON with the `device_map` that puts each of the module's parameters and buffers where the plan has it, and the
/// devices' `max_memory`. Throws for a plan that accelerate could not run.
std::string to_accelerate(const jit::Module& module, const Plan& plan);

std::optional<Plan> plan_if_it_fits(const PlanRequest& request);

/// Each task's device in a plan that was made for this request.
Labels devices_in(const Plan& plan, const PlanRequest& request);

}  // namespace cleave
