#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include <functional>
#include <span>

#include "ir/program.h"

namespace cleave {

/// Runs a stage for several requests at once, operator by operator, so that each weight is fetched once for all.
///
///   fetch w1   linear(a, w1)   linear(b, w1)   relu(a)   relu(b)   fetch w2   linear(a, w2)   linear(b, w2)
class Lockstep {
 public:
  /// One request. Its stack has the stage's inputs, and then its outputs, unless it gets an error.
  struct Member {
    jit::Stack* stack;
    /// Runs some work under the request's own settings, such as autocast.
    std::function<void(const std::function<void()>&)> within;
    std::exception_ptr error{};
  };

  /// Null unless a stage has fetches to share, and no setting that spans operators. `is_fixed` tells which of its
  /// inputs are the same for all requests.
  static std::shared_ptr<const Lockstep> of(jit::Graph& stage, const std::vector<bool>& is_fixed);

  /// A member that raises drops out, and the others go on.
  void run(std::span<Member> members) const;

 private:
  /// Nodes in a row, of which only the last may make a tensor. Values are numbered, the stage's inputs first.
  struct Piece {
    jit::Code code;
    bool is_shared;  ///< It runs once, and all members get its results.
    std::vector<std::size_t> inputs;
    std::vector<bool> is_last_use;
    std::vector<std::size_t> outputs;
  };

  static void run_piece(const Piece& piece, jit::Stack& values);

  std::vector<Piece> pieces_;  ///< The last one returns the stage's outputs.
  std::size_t value_count_ = 0;
};

}  // namespace cleave
