#pragma once

#include "frontend/sizing.h"
#include "planner/rewrites.h"

/// Shards and chunks as a rewrite before planning: the config's key `shard`. docs/internals/architecture.md has the
/// outline, and rule.h the terms.
namespace cleave::shard {

/// Cuts an analysis as a plan records, and chooses nothing. Throws for cuts that the rules do not allow.
/// `with_data` is for sizing by a run of the example: see `cut_weights`.
///
/// Returns the origins of the tasks in the graph as it was before the last kind of cut.
Origins cut_as_planned(Analysis& analysis, const Plan::Cuts& cuts, bool with_data = false);

/// Sizes an analysis that has been cut. `original` is the model before.
Model size_cut(const Analysis& analysis, const Plan::Cuts& cuts, const Model& original, const Examples& examples);

/// Makes another method of the module read shards too.
void use_shards(Analysis& other, const std::vector<ShardedWeight>& weights);

/// A weight whose shards are on their devices already.
struct PlacedShards {
  at::Tensor whole;
  std::int64_t dim;
  std::vector<at::Tensor> shards;
};

/// Makes the methods read those shards. A weight for which no rule allows that is read whole, where it is.
void use_placed_shards(Analysis& analysis, const std::vector<PlacedShards>& placed);

}  // namespace cleave::shard
