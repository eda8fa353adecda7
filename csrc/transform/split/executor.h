#pragma once

#include "frontend/analysis.h"

/// TorchScript's executor optimises a method for speed, in ways that take more memory than a plan has room for. A saved
/// file cannot turn its passes off. So a split's code is written in forms that those passes leave alone.
namespace cleave {

/// Turns each `for` loop that computes on tensors into a `while` loop. The executor would unroll it, and then merge the
/// expressions that repeat, whose results would outlive their trips.
void keep_loops_rolled(const MethodAnalysis& method);

/// Whether the executor may join some of a graph's matrix products: eight that share an operand, or four whose results
/// are summed. It would concatenate their operands, weights included.
bool has_products_to_join(jit::Graph& graph);

/// Puts each product in a branch of its own, as the executor joins only products of one block. Both sides are the same.
void keep_products_apart(jit::Graph& graph);

}  // namespace cleave
