#pragma once

#include "shard/editor.h"

namespace cleave::shard {

/// Makes each run go through its dimension piece by piece. Throws for one that the rules do not allow.
///
/// The code checks that a call's tensors have the ranks, the matching sizes and the settings that the run was made for.
/// Any other call, and one that is a single piece, runs the original nodes:
///
///   if the ranks are the example's:
///     work out all sizes, and from them is_cut
///     for each piece, if is_cut: run the operators on it, and copy the results into the whole ones
///   if not is_cut:
///     the original nodes
void apply_chunks(Editor& editor, const std::vector<Plan::Chunking>& chunks);

}  // namespace cleave::shard
