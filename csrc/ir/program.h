#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace cleave {

namespace aten = c10::aten;
namespace jit = torch::jit;
namespace prim = c10::prim;

/// An attribute of a module, by its path from the root.
struct Attribute {
  std::string path;
  c10::IValue value;
};

/// `self`, and the values that read an attribute which the graph never rebinds.
using Attributes = std::unordered_map<const jit::Value*, Attribute>;

/// An argument that stays on its devices between calls, and the field of the result that is passed for it next time.
struct CacheArgument {
  std::string name;
  std::size_t input;
  std::size_t field;
};

/// One method as a graph of its own, with no calls, no dead code and no shapes in its types.
///
/// Each attribute that the method never reassigns is read once, at the top. A list that is only ever an operator's
/// argument is built right before each such operator.
struct Program {
  std::string method;
  std::shared_ptr<jit::Graph> graph;
  Attributes attributes;
  /// If not empty, the names that `name_nodes` returns. This lets tasks keep their names after the graph is changed.
  std::unordered_map<const jit::Node*, std::string> names{};
  /// Facts from the example inputs: which arguments hold sparse or quantized tensors, and whether any is expanded.
  std::unordered_set<const jit::Value*> host_only_arguments{};
  bool has_expanded_argument = false;
  std::vector<CacheArgument> cache{};

  // What cutting operators into pieces leaves behind. See transform/shard.
  bool may_have_other_strides = false;                ///< Than the original, so that a `view` could fail.
  std::unordered_set<const jit::Block*> unplanned{};  ///< Sized only if an example takes them.
  std::unordered_set<const jit::Node*> on_caller{};
  std::unordered_map<std::string, std::string> twins{};  ///< The names of pairs of nodes that must share a device.
};

/// Throws, with the names that exist, if the module has no such method.
jit::Method find_method(const jit::Module& module, const std::string& name);

/// Inlines and simplifies a method for splitting. Throws if it uses autocast, or code that Cleave cannot analyse.
Program prepare(const jit::Module& module, jit::Function& method);

/// The same for a bare graph. `self` is the module behind its first input, or None.
Program prepare(jit::Graph& source, const c10::IValue& self, const std::string& name);

/// `prepare` without the checks and device rewrites that only a split needs. Its tasks get the same names.
Program simplify(jit::Graph& source, const c10::IValue& self, const std::string& name);

/// The same for a graph that has no calls, which it changes.
Program simplify_inlined(std::shared_ptr<jit::Graph> graph, const c10::IValue& self, const std::string& name);

/// Throws if an inlined graph has code that Cleave cannot analyse. `task` completes the message "cannot ...".
void refuse_opaque(jit::Graph& graph, const std::string& task);

/// Whether a value is the object of a `with autocast` block.
bool is_autocast(const jit::Value* value);

/// Throws if the graph has a `with` block that may enable autocast, where dtypes are only decided at run time.
void refuse_autocast(jit::Graph& graph, const std::string& task);

Attributes find_attributes(jit::Graph& graph, const c10::IValue& self);

/// The path of the module that a node came from: empty for the root, and in a frozen module.
std::string module_path(const jit::Node* node);
std::string module_path(const jit::ScopePtr& scope);

/// "layer1.0" and "conv1" give "layer1.0.conv1".
std::string child_path(const std::string& parent, const std::string& name);

/// Whether `path` is that of a submodule or an attribute of `parent`, at any depth.
bool is_under(std::string_view path, std::string_view parent);

/// Whether a node is a constant, or the placeholder for a value that is never set. Either can be copied to any graph.
bool is_literal(const jit::Node* node);

/// Whether a node is a task: anything but a literal, an argument list, or a read of an attribute that is never rebound.
bool is_task(const Program& program, const jit::Node* node);

/// The `If` or `Loop` right around a node, and the outermost `Loop` around it. Null if there is none.
const jit::Node* enclosing(const jit::Node* node);
jit::Node* outermost_loop(const jit::Node* node);

/// The node of `block` that is `node` or holds it, or null if `node` is outside the block.
jit::Node* ancestor_in(jit::Node* node, const jit::Block* block);

/// Every node in program order, for passes that change the graph as they go.
std::vector<jit::Node*> all_nodes(jit::Graph& graph);

/// Calls `visit` on each node of a block in program order. An `If` or a `Loop` comes before the nodes inside it.
template <class Visit>
void for_each_node(jit::Block* block, const Visit& visit) {
  for (jit::Node* node : block->nodes()) {
    visit(node);
    for (jit::Block* inner : node->blocks()) {
      for_each_node(inner, visit);
    }
  }
}

}  // namespace cleave
