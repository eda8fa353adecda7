#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace cleave {

namespace jit = torch::jit;

/// An attribute of a module, by its path from the root.
struct Attribute {
  std::string path;
  c10::IValue value;
};

/// `self`, and the values that read an attribute which the graph never rebinds.
using Attributes = std::unordered_map<const jit::Value*, Attribute>;

/// One method as a graph of its own, with no calls, no dead code and no shapes in its types.
///
/// Reads of attributes that the method never rebinds stand once, at the top. A list that is only ever an operator's
/// argument is built right before each such operator.
struct Program {
  std::string method;
  std::shared_ptr<jit::Graph> graph;
  Attributes attributes;
  /// Empty, or the name of every task. A graph that has changed thus keeps its nodes' names.
  std::unordered_map<const jit::Node*, std::string> names{};
  /// What only the examples show: the arguments with sparse or quantized tensors, and whether one is expanded.
  std::unordered_set<const jit::Value*> host_only_arguments{};
  bool has_expanded_argument = false;
};

/// Throws, with the names that exist, if the module has no such method.
jit::Method find_method(const jit::Module& module, const std::string& name);

/// Throws for a method that holds what Cleave cannot see into.
Program prepare(const jit::Module& module, jit::Function& method);

/// The same for a bare graph. `self` is the module behind its first input, or None.
Program prepare(jit::Graph& source, const c10::IValue& self, const std::string& name);

/// The part of `prepare` that does not assume a split. It leaves the same nodes, under the same names.
Program simplify(jit::Graph& source, const c10::IValue& self, const std::string& name);

/// Throws if an inlined graph holds what Cleave cannot see into. `task` completes "cannot ...".
void refuse_opaque(jit::Graph& graph, const std::string& task);

/// Whether a value is the object of a `with autocast` block.
bool is_autocast(const jit::Value* value);

/// Throws if it has a block that may enable autocast, in which the executor decides each operator's dtypes.
void refuse_autocast(jit::Graph& graph, const std::string& task);

Attributes find_attributes(jit::Graph& graph, const c10::IValue& self);

/// The path of the module that a node came from: empty for the root, and in a frozen module.
std::string module_path(const jit::Node* node);
std::string module_path(const jit::ScopePtr& scope);

/// "layer1.0" and "conv1" give "layer1.0.conv1".
std::string child_path(const std::string& parent, const std::string& name);

/// Whether `path` is that of a submodule or an attribute of `parent`, at any depth.
bool is_under(std::string_view path, std::string_view parent);

/// A constant, or the placeholder for a value that is never set. Any function can have one of its own.
bool is_literal(const jit::Node* node);

/// Whether a node is a task: anything but a literal, an argument list, or a read of an attribute that is never rebound.
bool is_task(const Program& program, const jit::Node* node);

/// The `If` or `Loop` right around a node, and the outermost `Loop` around it. Null if there is none.
const jit::Node* enclosing(const jit::Node* node);
jit::Node* outermost_loop(const jit::Node* node);

/// Every node in program order, for passes that change the graph as they go.
std::vector<jit::Node*> all_nodes(jit::Graph& graph);

/// Calls `visit` on each node of a block in program order, a region before its contents.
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
