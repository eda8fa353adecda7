#pragma once

#include <cleave/config.h>
#include "frontend/sizing.h"

#include "partition/strategy.h"

/// The config's key `fuse`.
namespace cleave {

/// Fuses an analysis, and turns its sized graph and the options into those of the result. A config thus speaks of the
/// original's nodes and operators, and a group has only members of which it says the same.
/// `homes` may be the labels of an unfused plan. A group then has only members that it has on one `cpu`.
std::vector<FusedGroup> fuse_to_plan(Analysis& analysis, SizedGraph& sized, StrategyOptions& options,
                                     const std::vector<Inputs>& examples, const Devices& devices, const Config& config,
                                     const Labels& homes = {});

/// Fuses an analysis as a plan says. Throws for a group that cannot be one node.
void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups);

/// The same, and the sizes of the result.
SizedGraph size_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups,
                           const std::vector<Inputs>& examples);

}  // namespace cleave
