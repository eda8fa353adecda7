#pragma once

#include "ir/inline_calls.h"

/// The code that fetches offloaded weights. It has three forms:
///
///   in a split's methods and its file    w1 = __torch__.cleave.fetch(w, device)       ...   linear(x, w1)
///   inlined, for an analysis             w1 = aten::to[fetch=1](w, device)            ...   linear(x, w1)
///   as Cleave runs it                    f = cleave::_start_fetch(w, device)          ...   linear(x,
///   _finish_fetch(f))
///
/// The first is plain TorchScript, in which the copy is made at once. All three take the same memory.
namespace cleave {

/// Adds the plain function `fetch` to a unit.
jit::Function& define_fetch(jit::CompilationUnit& unit);

/// Emits a call of that function.
jit::Value* emit_fetch_call(jit::Function& fetch, jit::Value* weight, jit::Value* device);

/// Emits a fetch in its inlined form.
jit::Value* emit_inlined_fetch(jit::Value* weight, jit::Value* device);

/// A copy of a split's graph without calls, with its fetches in their inlined form.
std::shared_ptr<jit::Graph> inline_stages(jit::Graph& graph);

/// Turns each inlined fetch into its start, and its finish just before its first use. Returns whether there was any.
bool overlap_fetches(jit::Graph& graph);

bool starts_or_finishes_a_fetch(const jit::Node* node);

/// Makes the methods of a split run with `overlap_fetches`. Their graphs, which is what is saved, stay as they are.
void run_fetches_ahead(const jit::Module& split);

}  // namespace cleave
