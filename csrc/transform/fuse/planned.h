#pragma once

#include <vector>

#include "frontend/sizing.h"
#include "planner/rewrites.h"

/// Fusion as a rewrite before planning: the config's key `fuse`.
namespace cleave {

/// Chooses groups, fuses them in `analysis`, which `request` was made from, and returns the request for the fused
/// model. The members of a group have one constraint class. If `only_on_host` gives each task's device in an unfused
/// plan, a group also has only members that this plan puts on the same `cpu` device.
PlanRequest fuse_request(Analysis& analysis, const PlanRequest& request, const Examples& examples,
                         const Labels& only_on_host = {});

/// Fuses an analysis as a plan records, and chooses nothing. Throws for a group that cannot be one node.
void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups);

/// Does the same, and returns the sized model of the result. `original` is the model before fusion.
Model fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups, const Model& original,
                      const Examples& examples);

}  // namespace cleave
