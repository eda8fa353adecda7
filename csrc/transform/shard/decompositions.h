#pragma once

#include "shard/editor.h"

/// Some of LibTorch's operators are whole layers, with several weights and large temporaries of their own. One that is
/// too large is first replaced with the simpler operators that it stands for, which have rules.
namespace cleave::shard {

bool can_be_decomposed(const MethodAnalysis& method, jit::Node* node);

/// Throws for a node that has no decomposition.
void apply_decompositions(Editor& editor, const std::vector<std::string>& nodes);

}  // namespace cleave::shard
