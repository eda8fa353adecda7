#pragma once

#include <cleave/config.h>
#include "frontend/sizing.h"

#include "partition/strategy.h"

/// From a config's names and texts to the planner's terms.
namespace cleave {

/// Each throws, with the values that exist, for any other.
Objective objective_of(const Config& config);
MemoryModel memory_model_of(const Config& config);
TimeModel time_model_of(const Config& config);

/// What a profile says of the examples that it was made on.
std::string describe_examples(const std::vector<Inputs>& examples);

/// Throws for a name that means nothing, and for a profile of another model or of other inputs.
StrategyOptions strategy_options(const Config& config, const Analysis& analysis, const std::vector<Inputs>& examples,
                                 const TaskGraph& graph, const Devices& devices);

}  // namespace cleave
