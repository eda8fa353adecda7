#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// A run of the host's kernel on small blank tensors, to see what it allocates.
///
/// A meta kernel gives the right sizes, but may give other strides, and knows nothing of temporaries. A trial keeps
/// the arguments' dtypes and the order of their strides, and shrinks each large size to one of its own. What it sees
/// is scaled back by the tensor that it matches:
///
///   mse_loss(x, y)   real [4096, 512], tried [10, 9]   the result has a storage of 90 floats, so of 4096 * 512
class Trial {
 public:
  /// Nothing, if the kernel is one that holds no surprises, or if it does not take blank tensors.
  static std::optional<Trial> run(const c10::OperatorHandle& op, const torch::jit::Stack& arguments);

  /// Gives meta results the strides and the storage that the kernel would.
  void correct(torch::jit::Stack& results) const;

  /// The most bytes that the kernel holds in temporaries, for arguments and results of the real sizes. Temporaries
  /// that match none of those, such as each thread's buffer, are left out: they depend on the machine.
  [[nodiscard]] Bytes temporaries(const torch::jit::Stack& results) const;

  /// An allocation, or with negative bytes a release.
  struct Event {
    const void* address;
    Bytes bytes;
  };

 private:
  struct Pair {
    at::Tensor small;
    at::Tensor real;
  };

  [[nodiscard]] std::vector<Pair> pair_results(const torch::jit::Stack& results) const;
  /// The real size of an allocation of the trial, or nothing if it matches no tensor.
  [[nodiscard]] std::optional<Bytes> scaled(Bytes bytes, const std::vector<Pair>& results) const;

  std::vector<Pair> arguments_;
  torch::jit::Stack results_;
  std::vector<Event> events_;
};

}  // namespace cleave
