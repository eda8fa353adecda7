#pragma once

#include <filesystem>
#include <functional>

#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// "split.pt" gives "split.rank1.pt".
std::filesystem::path file_of_rank(const std::filesystem::path& path, std::int64_t rank);

/// Hands `take` each rank's share of a split module whose tensors only claim their devices. In a share, the weights
/// that the rank does not compute on are placeholders of one element, and the methods raise unless a pipeline runs
/// them. `split` is used up. `devices` are the plan's.
void for_each_rank_shard(jit::Module split, const Plan& plan, const std::vector<c10::Device>& devices,
                         const std::function<void(std::int64_t rank, const jit::Module& share)>& take);

}  // namespace cleave
