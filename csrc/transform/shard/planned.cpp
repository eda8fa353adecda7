#include "shard/planned.h"

#include "shard/chunks.h"
#include "shard/decompositions.h"
#include "shard/shards.h"
#include "shard/weight_uses.h"

namespace cleave::shard {

Origins cut_as_planned(Analysis& analysis, const Plan::Cuts& cuts, bool with_data) {
  Origins origins;
  const auto edit = [&](const auto& apply, const auto& list) {
    if (!list.empty()) {
      Editor editor(analysis);
      apply(editor, list);
      origins = std::move(editor).finish();
    }
  };
  edit(apply_decompositions, cuts.decomposed);
  if (!cuts.shards.empty()) {
    edit(apply_shards, cut_weights(analysis, cuts.shards, with_data));
  }
  edit(apply_chunks, cuts.chunks);
  return origins;
}

Model size_cut(const Analysis& analysis, const Plan::Cuts& cuts, const Model& original, const Examples& examples) {
  Model model = build_model(analysis, examples);
  model.source = original.source;
  model.cuts = cuts;
  for (const ShardedWeight& weight : analysis.sharded) {
    for (const ShardedWeight::Shard& shard : weight.shards) {
      const auto id = analysis.weight_of.find(shard.tensor.storage().unsafeGetStorageImpl());
      if (id == analysis.weight_of.end()) {
        continue;
      }
      model.graph.weights[id->second].is_shard = true;
      if (shard.tensor.is_meta()) {  // One that must be copied is in no file.
        model.graph.weights[id->second].is_mapped =
            weight.whole.is_meta() && has_dense_shards(weight.whole, weight.dim);
      }
    }
  }
  return model;
}

void use_shards(Analysis& other, const std::vector<ShardedWeight>& weights) {
  if (!weights.empty()) {
    Editor editor(other);
    apply_shards(editor, weights);
    std::move(editor).finish();
  }
}

void use_placed_shards(Analysis& analysis, const std::vector<PlacedShards>& placed) {
  std::vector<ShardedWeight> weights;
  for (const auto& [whole, dim, shards] : placed) {
    const auto id = analysis.weight_of.find(whole.storage().unsafeGetStorageImpl());
    const auto has_obstacle = [&](const MethodAnalysis& method) {
      return find_uses(method, whole, dim).obstacle != nullptr;
    };
    if (id == analysis.weight_of.end() || std::ranges::any_of(analysis.methods, has_obstacle)) {
      continue;
    }
    weights.push_back(
        outline_shards(whole, analysis.graph.weights[id->second].name, dim, std::ssize(shards), weights.size()));
    for (std::size_t at = 0; at < shards.size(); ++at) {
      weights.back().shards[at].tensor = shards[at];
    }
  }
  use_shards(analysis, weights);
}

}  // namespace cleave::shard
