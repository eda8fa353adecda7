#pragma once

#include "frontend/sizing/run.h"
#include "planner/planner.h"
#include "shard/timeline.h"

/// Chooses the fewest cuts that, by an estimate, bring a model within some room. Each function takes the analysis and
/// the request as the cuts before it have left them.
namespace cleave::shard {

std::vector<std::string> choose_decompositions(const Analysis& analysis, const PlanRequest& request, const Room& room);

/// How many shards each weight needs. One means that it can stay whole.
IdVector<WeightId, std::int64_t> shards_needed(const Analysis& analysis, const PlanRequest& request, const Room& room);

struct ChosenShards {
  std::vector<Plan::Sharding> shards;
  std::vector<std::string> obstacles;  ///< A sentence for each weight that cannot be cut.
};

/// Finds a dimension for each weight that is to have several pieces.
ChosenShards choose_shards(const Analysis& analysis, const TaskGraph& sized,
                           const IdVector<WeightId, std::int64_t>& pieces, bool may_split_sums);

/// Whether any operator has more live beside it than the room allows.
bool needs_chunks(const Analysis& analysis, const PlanRequest& request, const Room& room);

std::vector<Plan::Chunking> choose_chunks(const Analysis& analysis, const PlanRequest& request,
                                          const ExampleValues& values, const Room& room);

}  // namespace cleave::shard
