#pragma once

#include <unordered_set>

#include "alias/effects.h"

namespace cleave::shard {

/// The values whose order in memory may decide a result: they lead to a random draw, which fills a tensor in that
/// order, or to an operator that reads strides. A run must not make them, as a piece of one row does not show that
/// order.
std::unordered_set<const jit::Value*> seen_layouts(const Effects& effects);

}  // namespace cleave::shard
