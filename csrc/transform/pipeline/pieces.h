#pragma once

#include <functional>

#include "ir/program.h"

namespace cleave {

/// Cuts a stage's nodes, in their order, before each one that would hold up earlier work. A stage that computes one
/// branch and then joins it with another thus starts on its own branch at once.
///
/// `must_wait` is asked about each input that is read, in order. It says whether that one may come later than all that
/// it was asked about before.
std::vector<std::vector<jit::Node*>> pieces_of(jit::Graph& stage, const std::function<bool(std::size_t)>& must_wait);

}  // namespace cleave
