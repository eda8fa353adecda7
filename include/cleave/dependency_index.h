#pragma once

#include <cleave/error.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace cleave {

/// Who writes and who reads each value of one block, and edits that keep those answers right.
///
/// An `If` or a `Loop` stands for all that its blocks do, and each block has an index of its own. Copies and the
/// indexes of other blocks share one graph, and see each other's edits. Lists of nodes are in program order.
/// Whatever throws cleave::Error has changed nothing. One thread at a time may use the indexes of a graph.
class CLEAVE_API DependencyIndex {
 public:
  using Node = torch::jit::Node;
  using Value = torch::jit::Value;

  struct Span {
    std::vector<Node*> nodes;
    std::vector<Value*> inputs;   ///< Read by those nodes, and made by none of them.
    std::vector<Value*> outputs;  ///< Written by those nodes, and seen by something else.
  };

  /// Indexes a copy of a method, with its calls inlined and its nodes named as in a plan. Weights are values, named by
  /// their paths. Edits never change `module`.
  explicit DependencyIndex(const torch::jit::Module& module, const std::string& method = "forward");

  /// Indexes a graph as it is, and edits that very graph. Nothing else may edit it meanwhile. Its calls count as side
  /// effects. The `reserved` values count as wanted, beside the graph's outputs.
  explicit DependencyIndex(std::shared_ptr<torch::jit::Graph> graph, const std::vector<Value*>& reserved = {});

  [[nodiscard]] std::vector<Node*> nodes() const;

  /// What a node or its blocks take from outside it. Constants other than tensors are no values.
  [[nodiscard]] std::vector<Value*> reads(Node* node) const;

  /// A node's results, and then what it is given to write to in place.
  [[nodiscard]] std::vector<Value*> writes(Node* node) const;

  [[nodiscard]] std::vector<Node*> readers(Value* value) const;

  /// The node that makes a value, and those that may then write to it in place, through any alias.
  [[nodiscard]] std::vector<Node*> writers(Value* value) const;

  /// The nodes that depend on `start` and that `end` depends on. An empty list sets no limit.
  [[nodiscard]] Span between(const std::vector<Value*>& start = {}, const std::vector<Value*>& end = {}) const;

  /// The indexes of a node's blocks: two for an `If`, and one for a `Loop`.
  [[nodiscard]] std::vector<DependencyIndex> blocks(Node* node) const;

  /// The index of the block around this one, and the node there that holds this one. Nothing, for the outermost.
  [[nodiscard]] std::optional<DependencyIndex> parent() const;
  [[nodiscard]] Node* owner() const;

  /// Whether nothing that a node writes is read or wanted. A node stays if it has no results, has side effects,
  /// communicates, writes to what the caller or the module can see, or draws random numbers before another does.
  [[nodiscard]] bool should_remove(Node* node) const;

  /// Makes the graph return `values`, in place of what it did.
  void want(const std::vector<Value*>& values);

  /// Stops a node from reading a value. A list loses the element, and an optional argument becomes None. Anywhere else
  /// a hole is left, and the node must be removed before the graph can run.
  void crop_input(Node* node, Value* value);

  /// Stops a node from making a value. If that is still read or wanted, it becomes a new input of the graph, which is
  /// returned and takes over its name. Otherwise it is gone, and the result is null.
  Value* crop_output(Node* node, Value* value);

  /// Removes a node. What it reads of `reserved` stays wanted, and what it makes of them becomes an input of the graph,
  /// as with `crop_output`. Throws if any other of its results is still read.
  void remove(Node* node, const std::vector<Value*>& reserved = {});

  /// Names stay as they are through all edits. An unknown one is an error that gives the nearest.
  [[nodiscard]] Node* node(const std::string& name) const;
  [[nodiscard]] Value* value(const std::string& name) const;
  [[nodiscard]] std::string name(const Node* node) const;
  [[nodiscard]] std::string name(const Value* value) const;

  [[nodiscard]] std::shared_ptr<torch::jit::Graph> graph() const;

  /// For an index of a module: the edited graph as a module, with a copy of the weights that are read or reserved.
  [[nodiscard]] torch::jit::Module module() const;

 private:
  struct State;

  DependencyIndex(std::shared_ptr<State> state, torch::jit::Block* block);
  void check() const;                  ///< Throws if this block is gone.
  void check(const Node* node) const;  ///< Also if the node is not in it.

  std::shared_ptr<State> state_;
  torch::jit::Block* block_;
};

}  // namespace cleave
