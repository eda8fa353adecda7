#pragma once

#include <torch/csrc/jit/ir/ir.h>

/// TorchScript's executor joins matrix products: eight that share an operand, or four whose results are summed. It then
/// concatenates their operands, weights included, which a plan has no room for. A saved file cannot turn that pass off.
namespace cleave {

/// Whether a graph may have such products, once the executor has unrolled its loops.
bool has_products_to_batch(torch::jit::Graph& graph);

/// Puts each product in a branch of its own, as the executor joins only products of one block. Both sides are the same.
void keep_products_apart(torch::jit::Graph& graph);

}  // namespace cleave
