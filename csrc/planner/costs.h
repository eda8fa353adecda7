#pragma once

#include "graph/model.h"
#include "partition/strategy.h"

/// From a config's names and texts to the planner's terms.
namespace cleave {

/// Each throws, with the values that exist, for any other.
Objective objective_of(const PlanOptions& config);
MemoryModel memory_model_of(const PlanOptions& config);
TimeModel time_model_of(const PlanOptions& config);

/// Throws for a name that means nothing, and for a profile of another model or of other inputs.
StrategyOptions strategy_options(const PlanOptions& config, const Model& model, const Devices& devices);

}  // namespace cleave
