#pragma once

#include <filesystem>
#include <functional>

#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// "split.pt" gives "split.rank1.pt".
std::filesystem::path file_of_rank(const std::filesystem::path& path, std::int64_t rank);

/// Calls `take` with each rank's shard: a copy of `split` in which the weights that the rank does not compute on are
/// one-element placeholders, and whose methods raise unless a pipeline runs them. The tensors of `split` must only
/// claim their devices (see `claim_device`), and `split` is modified. `devices[i]` is for `plan.devices[i]`.
void for_each_rank_shard(jit::Module split, const Plan& plan, const std::vector<c10::Device>& devices,
                         const std::function<void(std::int64_t rank, const jit::Module& shard)>& take);

}  // namespace cleave
