#pragma once

#include "ir/program.h"

/// A list hides which tensors an operator reads, so a tensor would be transferred again with every list that holds it.
/// These passes build lists right at their uses, where the tensors in them are plain to see.
namespace cleave {

/// Whether the user of a list or a dict neither changes it, nor keeps it, nor passes it on.
bool only_looks_at(const jit::Use& use);

/// Replaces a list of tensors that only grows by `append`, in its own block, with its contents at each use.
void unroll_appends(jit::Graph& graph);

/// Builds each list that is only ever an operator's argument right before each such operator.
void localise_argument_lists(jit::Graph& graph);

/// Whether a node builds a list that is only an operator's argument. Such a node counts as part of that operator.
bool is_argument_list(const jit::Node* node);

/// Moves a node to the end of its block, together with the nodes that build its argument lists.
void move_to_end(jit::Node* node);

}  // namespace cleave
