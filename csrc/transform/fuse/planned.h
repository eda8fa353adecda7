#pragma once

#include <vector>

#include "frontend/sizing.h"
#include "planner/rewrites.h"

/// Fusion as a rewrite before planning: the config's key `fuse`.
namespace cleave {

/// Chooses groups, fuses `analysis`, which the request was made from, and returns the request for the result. A group
/// has only members of which the request says the same. With `only_on_host`, the labels of an unfused plan, it also has
/// only members that those put on one `cpu`.
PlanRequest fuse_request(Analysis& analysis, const PlanRequest& request, const Examples& examples,
                         const Labels& only_on_host = {});

/// Fuses an analysis as a plan records, and chooses nothing. Throws for a group that cannot be one node.
void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups);

/// The same, and the model of the result. `original` is the analysis's.
Model fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups, const Model& original,
                      const Examples& examples);

}  // namespace cleave
