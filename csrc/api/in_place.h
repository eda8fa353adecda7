#pragma once

#include <cleave/cleave.h>
#include "shard/planned.h"

namespace cleave {

/// Splits further methods over weights that `first` has already put on their devices, and that stay there. They must
/// fit beside all the weights and the cache of `first`. What `module` has on the host stays there too.
torch::jit::Module split_in_place(const torch::jit::Module& module, Config config, const Plan& first,
                                  const std::vector<shard::PlacedShards>& shards);

}  // namespace cleave
