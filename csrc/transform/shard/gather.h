#pragma once

#include <set>

#include "shard/editor.h"
#include "shard/host_code.h"
#include "shard/run.h"

namespace cleave::shard {

/// A node of a run: an operator with its marks, or else host code.
struct Member {
  jit::Node* node;
  std::optional<Marks> marks{};
  Trace trace{};
};

/// The nodes of a run, once they stand side by side. `nodes` also has those that unpack an operator's results.
struct Gathered {
  std::vector<Member> members;
  std::vector<jit::Node*> nodes;
};

/// Moves the nodes of a run together. The nodes between them that depend on them come after, and the others before.
/// Throws if the plan's run is not a valid one, or overlaps those in `taken`, to which it adds its own nodes.
Gathered gather(Editor& editor, const Plan::Chunking& chunking, std::set<const jit::Node*>& taken);

[[noreturn]] void refuse_chunk(const std::string& node, std::string_view why);

/// Whether an operator's effects let it run on pieces: it draws nothing, and writes only to a tensor that is its own.
bool may_run_on_pieces(const Analysis& analysis, const MethodAnalysis& method, jit::Node* node);

/// The operand whose memory a node's results may share, or null.
jit::Value* viewed_operand(const MethodAnalysis& method, const jit::Node* node);

}  // namespace cleave::shard
