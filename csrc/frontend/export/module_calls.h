#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "export/schema.h"

namespace cleave::exported {

/// One call of a module. `key` tells its calls apart.
struct StackEntry {
  std::string key;
  std::string path;
};

/// The calls that a node was made in, outermost first, without the root's. Paths that are not in `modules` are left
/// out.
std::vector<StackEntry> module_stack(const JsonView& node, const std::unordered_set<std::string>& modules);

/// An exported graph is flat. This gives its nodes the scopes of the module calls that they came from, and marks where
/// each call ends, so that `inline_calls` finds the same as in a model with real calls.
class ModuleCalls {
 public:
  ModuleCalls(jit::Graph& graph, const std::unordered_set<std::string>& modules) : graph_(graph), modules_(modules) {}

  /// Sets the graph's scope to that of a node, which is about to be emitted at the end of the top block.
  void enter(const JsonView& node);

  /// PyTorch records no modules inside a branch or a loop. There, a node that reads a weight joins that weight's
  /// module.
  static void join_module_of_weight(jit::Node* node);

  /// Ends the calls that are open.
  void leave_all();

  /// Call it once the graph is complete. A call's results are the tensors that it made and that are used after it.
  void mark_results();

 private:
  struct Call {
    std::string key;
    jit::ScopePtr scope;
    jit::Node* before;  ///< The node before its first.
    jit::Node* last = nullptr;
  };

  void leave_to(std::size_t depth);

  jit::Graph& graph_;
  const std::unordered_set<std::string>& modules_;
  std::vector<Call> open_;
  std::vector<Call> ended_;
};

}  // namespace cleave::exported
