#pragma once

#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <unordered_map>

namespace cleave {

/// Runs one node without blocks at a time. Skips those with outside effects: print, warn, save, seeding and `with`.
class NodeRunner {
 public:
  /// Replaces the node's inputs on `stack` with its outputs.
  void run(torch::jit::Node* node, torch::jit::Stack& stack);

 private:
  std::unordered_map<const torch::jit::Node*, torch::jit::Code> compiled_;
};

}  // namespace cleave
