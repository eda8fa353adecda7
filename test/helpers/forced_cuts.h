#pragma once

#include "helpers/modules.h"

namespace cleave::test {

/// Each way to cut all of `forward` as one run, with a random length for its pieces.
std::vector<Plan::Chunking> whole_runs(const Module& module, const Inputs& example, unsigned seed);

/// Each way to shard a weight of `forward`, sums included, into a random number of pieces.
std::vector<Plan::Sharding> all_shardings(const Module& module, unsigned seed);

/// Shards and chunks wherever a rule allows them, at random.
Plan::Cuts random_cuts(const Module& module, const Inputs& example, unsigned seed);

}  // namespace cleave::test
