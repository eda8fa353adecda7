#pragma once

#include "frontend/sizing/probe.h"
#include "frontend/sizing/recorder.h"

namespace cleave {

/// Records the memory that autograd holds while a method that takes gradients runs on real tensors.
///
/// An operator whose result needs a gradient may save its inputs and results on its own device, and its part of the
/// backward pass runs there too. The backward pass's allocations cannot be traced to operators, so each such device is
/// charged the peak of the whole pass.
class Tape {
 public:
  explicit Tape(Recorder& recorder) : recorder_(recorder) {}

  /// Records what the current step's operator may save for the backward pass. `fresh` is its results' new bytes.
  /// On meta tensors, which have no graph behind them, every result counts as needing a gradient.
  void note_operator(const torch::jit::Stack& inputs, const torch::jit::Stack& results, const Observation& seen,
                     Bytes fresh);

  /// What `restore` goes back to, after a branch that the example does not take.
  struct Checkpoint {
    std::size_t entries;
    Bytes guessed;
  };
  [[nodiscard]] Checkpoint checkpoint() const { return {entries_.size(), guessed_}; }
  void restore(Checkpoint checkpoint);

  /// Adds the steps of a backward pass after the current one. `seen` is null if the pass could not be run.
  /// `left_before` is what `left_over` returned before the pass, which may have freed that memory.
  void note_backward(const Observation* seen, Bytes left_before);

  /// Keeps every value that is saved for the backward pass alive until the current step.
  void hold_saved();

  /// The bytes that earlier backward passes have left alive, on any device: gradients, and the graphs behind them.
  Bytes left_over();

 private:
  struct Entry {
    TaskId task;
    std::vector<ValueId> saved;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;  ///< Of inputs and results, except weights.
    Bytes bytes = 0;                                                  ///< The size of the operator's results.
  };

  Recorder& recorder_;
  std::vector<Entry> entries_;
  Allocations left_over_;
  Bytes guessed_ = 0;  ///< What the passes that could not be run may have left alive.
};

}  // namespace cleave
