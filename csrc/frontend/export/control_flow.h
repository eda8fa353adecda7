#pragma once

#include <functional>
#include <vector>

#include "ir/program.h"

/// Emits torch.export's control flow as `prim::If` and `prim::Loop`.
namespace cleave::exported {

using Values = std::vector<jit::Value*>;

/// Emits a subgraph at the insertion point, on these inputs, and returns its results.
using Body = std::function<Values(const Values& inputs)>;

Values emit_cond(jit::Value* predicate, const Body& yes, const Body& no, const Values& operands);

/// Both bodies take the carried values, and then the `shared` ones.
Values emit_while_loop(jit::Graph& graph, const Body& condition, const Body& body, const Values& carried,
                       const Values& shared);

/// The body takes the carried values, one row of each of `sequences`, and the `shared` values. It returns the next
/// carried values, and then results that are stacked. `map` is a scan that carries nothing.
Values emit_scan(const Body& body, const Values& carried, const Values& sequences, const Values& shared);

}  // namespace cleave::exported
