#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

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

/// For a piece of a method that gets an executor of its own. The optimiser sees no later write to the piece's results,
/// so it may fold a new list or tensor into a constant, which all calls would then share.
bool may_fold_into_results(jit::Graph& graph);

/// An executor that does not optimise where that is so.
std::shared_ptr<jit::GraphExecutor> executor_for_piece(const std::shared_ptr<jit::Graph>& graph,
                                                       const std::string& name);

}  // namespace cleave
