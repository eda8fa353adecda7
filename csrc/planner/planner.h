#pragma once

#include "graph/model.h"
#include "graph/options.h"
#include "partition/strategy.h"

/// From a model and options to a plan. Nothing here needs LibTorch.
namespace cleave {

/// Checks the options as far as that is possible without a model, and throws if they are invalid.
void check_options(const PlanOptions& config);

/// A model and its options, with every name resolved: pins, support and maps are written into the model's tasks, and
/// profiles and tables of times have become costs.
struct PlanRequest {
  Model model;
  Devices devices;
  StrategyOptions options;
};

/// Throws for a name that the model lacks, and for constraints that conflict.
PlanRequest resolve(Model model, const PlanOptions& options);

/// Places the tasks, cuts them into stages, verifies those and describes them. Throws NoPlacement if nothing fits.
Plan plan(const PlanRequest& request);

/// `resolve` and `plan`, and then advice if the options ask for it.
Plan plan(Model model, const PlanOptions& options);

/// Verifies a plan that was edited, and computes its stages and figures anew. The times that it has measured are kept
/// only if the model was sized on the `same_inputs` as the plan.
Plan revise(Model model, const Plan& edited, bool same_inputs = true);

}  // namespace cleave
