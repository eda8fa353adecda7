#pragma once

#include <functional>

#include "ir/program.h"

/// Small passes over a graph, each in a file of its own.
namespace cleave {

/// Runs `passes` with the graph's reads of `attributes` temporarily replaced by placeholder nodes, the stand-ins. The
/// reads must be at the top of the graph. Those that are still used afterwards come back there, as new nodes.
///
/// This saves time. LibTorch's passes build an AliasDb, at a cost quadratic in the number of values that may alias
/// anything of their type, as each read may. Hundreds of stand-ins share one such value, with the same conclusions.
void with_stand_ins(jit::Graph& graph, const Attributes& attributes, const std::function<void()>& passes);

/// Moves views of weights, such as `self.w.t()`, out of loops. Otherwise each iteration would make a new value, and
/// transfer it to whichever device reads it.
void hoist_weight_views(jit::Graph& graph, const Attributes& attributes);

/// Replaces each constant generator that the graph seeds with a node at the top that creates it. LibTorch folds
/// `torch.Generator()` into a constant, but saves a separate copy for each use, so the seeding and the draws would get
/// different generators. An unseeded generator stays a constant, as its state carries over from call to call.
void unfold_generators(jit::Graph& graph);

/// Removes tuples that are built only to be unpacked, as a stage's results are. They would look like aliases.
void bypass_tuples(jit::Graph& graph);

/// Makes `graph` a function of `unit`. Its inputs keep their names, and its other values get names that LibTorch saves
/// in linear time.
jit::Function* define_function(jit::CompilationUnit& unit, const c10::QualifiedName& name,
                               const std::shared_ptr<jit::Graph>& graph, bool may_mangle = false);

}  // namespace cleave
