#pragma once

#include <vector>

#include "frontend/sizing.h"
#include "planner/rewrites.h"

/// Fusion as a rewrite before planning: the config's key `fuse`.
namespace cleave {

/// Which groups an attempt to plan makes.
struct FusionScope {
  bool packs = false;  ///< On the host it makes layers, and keeps what depends only on weights.
  /// Each task's device in an unfused plan, by which a group's members on the host are on the same `cpu` device. May be
  /// empty, unless the scope packs or is only on the host, and there are other devices.
  Labels devices{};
  bool only_on_host = false;
  bool ignores_constraints = false;  ///< Tasks join whatever their pins are, since `devices` meets them all.
};

/// Chooses groups, fuses them in `analysis`, which `request` was made from, and returns the request for the fused
/// model. The members of a group have one constraint class.
PlanRequest fuse_request(Analysis& analysis, const PlanRequest& request, const Examples& examples,
                         const FusionScope& scope);

/// Fuses an analysis as a plan records, and chooses nothing. Throws for a group that cannot be one node.
void fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups);

/// Does the same, and returns the sized model of the result. `original` is the model before fusion.
Model fuse_as_planned(Analysis& analysis, const std::vector<FusedGroup>& groups, const Model& original,
                      const Examples& examples);

}  // namespace cleave
