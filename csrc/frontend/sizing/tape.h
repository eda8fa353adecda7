#pragma once

#include "frontend/sizing/probe.h"
#include "frontend/sizing/recorder.h"

namespace cleave {

/// What autograd holds while a method that takes gradients runs on real tensors.
///
/// An operator whose result needs a gradient may save its inputs and its results, on its own device. Its part of the
/// backward pass runs there too. Which part allocates what is not known, so each such device gets room for the most
/// that the whole pass held.
class Tape {
 public:
  explicit Tape(Recorder& recorder) : recorder_(recorder) {}

  /// Notes the present step, which made `fresh` bytes of results.
  void note_operator(const torch::jit::Stack& inputs, const torch::jit::Stack& results, const Observation& seen,
                     Bytes fresh);

  /// Adds the steps of a backward pass, after the present one. `seen` is null if the pass could not be run.
  /// `left_before` is `left_over` from before the pass, which may have freed it.
  void note_backward(const Observation* seen, Bytes left_before);

  /// Keeps all that is saved alive until the present step.
  void hold_saved();

  /// What earlier backward passes have left alive, on any device: gradients, and the graphs behind them.
  Bytes left_over();

 private:
  struct Entry {
    TaskId task;
    std::vector<ValueId> saved;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;  ///< Those of its tensors that are no weights.
    Bytes bytes = 0;                                                  ///< Of its results.
  };

  Recorder& recorder_;
  std::vector<Entry> entries_;
  Allocations left_over_;
};

}  // namespace cleave
