#pragma once

#include <map>

#include "frontend/analysis.h"
#include "ir/names.h"
#include "planner/rewrites.h"

namespace cleave::shard {

/// Keeps track of names and origins while the analysed methods' graphs are edited.
///
/// The pieces of "fc/aten::linear" are "fc/aten::linear@1" and so on. Any other node that is emitted for it is named
/// for its module and its own operator, as "fc/aten::cat+1".
class Editor {
 public:
  explicit Editor(Analysis& analysis);

  /// Throws, with the nearest names, unless a node has this name.
  [[nodiscard]] jit::Node* node_named(const std::string& name) const;
  [[nodiscard]] const std::string& name_of(const jit::Node* node) const { return names_.at(node); }
  [[nodiscard]] MethodAnalysis& method_of(const jit::Node* node) const;

  /// Nodes that are made while the result lives count as made for `origin`.
  [[nodiscard]] jit::WithCurrentScope emit_for(jit::Node* origin);

  /// Names a new node as the next piece of `origin`.
  void name_piece(const jit::Node* piece, const jit::Node* origin);
  /// Gives a new node the name that `origin` had at first.
  void pass_name_on(const jit::Node* piece, const jit::Node* origin);
  /// Renames `origin`, which stays for calls that are not cut, and ties it to the device of one of its pieces.
  void name_whole(const jit::Node* origin, const jit::Node* piece);

  void destroy(jit::Node* node);

  /// Removes the new nodes that are of no use, and analyses the methods again.
  Origins finish() &&;

  Analysis& analysis;

 private:
  void tidy(Program& program);
  std::string next_name(const std::string& stem);

  NodeNames names_;
  std::unordered_map<std::string_view, jit::Node*> nodes_;  ///< By their first names.
  std::unordered_map<const jit::Node*, TaskId> origins_;
  std::unordered_map<const jit::Scope*, std::pair<jit::ScopePtr, TaskId>> scopes_;
  std::map<std::string, int> counts_;
};

/// The contents of an attribute that is never rebound, or of a constant.
std::optional<c10::IValue> fixed_contents(const Program& program, const jit::Value* value);

/// The nodes that use a value, with the user of an argument list in that list's place.
std::vector<jit::Use> real_uses(const jit::Value* value);

}  // namespace cleave::shard
