#pragma once

#include "shard/editor.h"

namespace cleave::shard {

/// The tensor of each weight, if the methods read it as a tensor of its own. Otherwise it is undefined.
IdVector<WeightId, at::Tensor> weight_tensors(const Analysis& analysis);

/// The bounds and names of a weight's shards, without their tensors. `number` counts the module's sharded weights.
ShardedWeight outline_shards(const at::Tensor& whole, const std::string& name, std::int64_t dim, std::int64_t pieces,
                             std::size_t number);

/// Cuts the weights that a plan names. A shard whose elements lie side by side views the weight's memory, which may be
/// a mapped file. Any other has no data unless `with_data`, and `contents_of` copies it when it is needed.
std::vector<ShardedWeight> cut_weights(const Analysis& analysis, const std::vector<Plan::Sharding>& shards,
                                       bool with_data);
at::Tensor contents_of(const ShardedWeight& weight, const ShardedWeight::Shard& shard);

/// Whether each shard along a dimension is one stretch of the weight's memory.
bool has_dense_shards(const at::Tensor& weight, std::int64_t dim);

/// Runs each reader of these weights once for each shard, and puts the results together. The code takes inputs of any
/// shape. Throws if a weight has a use that no rule covers.
void apply_shards(Editor& editor, const std::vector<ShardedWeight>& weights);

}  // namespace cleave::shard
