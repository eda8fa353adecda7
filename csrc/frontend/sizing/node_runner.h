#pragma once

#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <unordered_map>

namespace cleave {

/// Runs single nodes without blocks, leaving out whatever would show outside the process.
class NodeRunner {
 public:
  /// Replaces the node's inputs on `stack` with its outputs.
  void run(torch::jit::Node* node, torch::jit::Stack& stack);

 private:
  std::unordered_map<const torch::jit::Node*, torch::jit::Code> compiled_;
};

}  // namespace cleave
