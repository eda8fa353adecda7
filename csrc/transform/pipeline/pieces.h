#pragma once

#include <functional>

#include "ir/program.h"

namespace cleave {

/// Cuts a stage's nodes into consecutive pieces, before each node that needs an input which may arrive late. A stage
/// that computes one branch and then joins it with another can thus start on its own branch at once.
///
/// `must_wait(i)` is called for each read of the stage's input i, in order. It returns whether that input may arrive
/// later than all those that it was called for before.
std::vector<std::vector<jit::Node*>> pieces_of(jit::Graph& stage, const std::function<bool(std::size_t)>& must_wait);

}  // namespace cleave
