#pragma once

#include <functional>

#include "ir/program.h"

namespace cleave {

/// The name prefix of the methods that pruning puts in place of calls of `forward`, with a different result.
inline constexpr std::string_view kPartialCall = "_pruned_call";

/// A place where one module called another.
struct Call {
  std::string path;
  bool is_forward = false;
  jit::Value* result = nullptr;
  jit::Node* last = nullptr;  ///< The call's last node. For a call with none, the node before, or the parameter node.
  jit::ScopePtr scope;
  bool is_partial = false;
  /// The result is a tuple made by tracing or export: the values that the caller went on to use, in an order of its
  /// own.
  bool is_traced_tuple = false;
};

struct Inlined {
  std::shared_ptr<jit::Graph> graph;
  std::vector<Call> calls;  ///< In the order in which they end.
};

/// May emit code that stands for a call of a function, and return its result. Null has the function inlined.
using CallReplacer = std::function<jit::Value*(const jit::Function& callee, const std::vector<jit::Value*>& arguments)>;

/// A copy of `graph` with every call and forked task inlined. Each call of a module has a scope of its own, inside
/// its caller's, that is named by the module's path. The executor's profiling nodes are left out, and so are branches
/// that constants rule out. Two copies number their values alike.
/// `self` is the object behind the first input, or None for a graph that has no module.
///
/// LibTorch's own inliner takes each callee's optimised graph, which differs with the executor's settings, and it
/// leaves calls through module interfaces in place.
Inlined inline_calls(jit::Graph& graph, const c10::IValue& self, const CallReplacer& replace = {});

/// A graph that has no calls, as an imported one, can still tell `inline_calls` of them. The nodes of each call have a
/// scope from `push_flat_call`, and are followed by a node from `create_end_of_flat_call`, which nothing uses.
jit::ScopePtr push_flat_call(const jit::ScopePtr& caller, const std::string& path);
jit::Node* create_end_of_flat_call(const jit::ScopePtr& call, c10::ArrayRef<jit::Value*> results);

/// Whether a method, or anything that it calls, has `autograd.grad` or `backward`.
bool takes_gradients(const jit::Module& module, const std::string& method);

}  // namespace cleave
