#pragma once

#include <functional>

#include "frontend/sizing.h"
#include "planner/planner.h"
#include "support/fail.h"

namespace cleave::shard {

/// A model that is analysed, sized and resolved, and the way to analyse it anew, as each rewrite edits an analysis.
struct Subject {
  const std::function<Analysis()>& analyse;
  const Examples& examples;
  const Analysis& analysis;
  const PlanRequest& request;
  bool may_shard = true;  ///< False: the weights must stay as they are, which leaves chunks.
  /// If set, it makes the changes to each cut model that the request's own model has had.
  std::function<void(Analysis&, Model&)> adjust{};
};

struct CutPlan {
  Plan plan;
  Analysis analysis;
  PlanRequest request;
};

/// Looks for the fewest cuts with which a model fits that otherwise does not. If there are none, it throws `refusal`,
/// with a line on the rule that is missing.
CutPlan cut_to_fit(const Subject& subject, const NoPlacement& refusal);

/// Looks for cuts that give a quicker plan than `whole`: by keeping operators off a slower device that they are on for
/// their size, or, with `shard: any`, by sharing them out.
std::optional<CutPlan> cut_to_speed_up(const Subject& subject, const Plan& whole);

}  // namespace cleave::shard
