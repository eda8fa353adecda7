#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>
#include <vector>

#include "graph/task_graph.h"

namespace cleave {

/// Writes a run into a task graph's values and steps, and remembers which value each live tensor is.
class Recorder {
 public:
  explicit Recorder(TaskGraph& graph) : graph_(graph) {}

  /// Starts a step. What follows goes into it.
  Step& begin(TaskId task);
  [[nodiscard]] Step& step() { return graph_.steps.back(); }
  void set_untaken(bool untaken) { untaken_ = untaken; }
  [[nodiscard]] bool untaken() const { return untaken_; }

  /// The value that a tensor is. One that no step made, and that is no weight, is the host's.
  ValueId value_of(const at::Tensor& tensor);
  void identify(const at::Tensor& tensor, ValueId value);
  void identify_weight(const at::Tensor& tensor, WeightId weight);

  /// A new name for a tensor, which is sent to each device afresh.
  ValueId rename(const at::Tensor& tensor);

  void use(ValueId value, Use::Kind kind);
  void hold(const c10::IValue& value);

  /// Notes that the step was given `given` for `value`: a result on that storage is a view of it.
  void give(const at::Tensor& given, ValueId value);

  /// Records the tensors in a result, and returns the bytes that are new.
  Bytes make(const c10::IValue& result);

  /// Records memory that the step leaves alive, and that is none of its results.
  void make_hidden(Bytes bytes);

  /// Whether a plain tensor of the present step is a weight, or a view of one.
  [[nodiscard]] bool is_weight(const at::Tensor& tensor) const;

  /// Moves the present step to the device of a tensor's storage, unless that is a weight's.
  void run_beside(const at::Tensor& tensor);

  /// Marks the tensors in `state` as kept for the next call.
  void retain(const c10::IValue& state);

 private:
  struct Known {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> alive;  ///< Keeps the address from reuse.
    ValueId value;
  };

  struct Given {
    ValueId value;
    std::size_t bytes;
  };

  TaskGraph& graph_;
  bool untaken_ = false;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::size_t sweep_at_ = 0;
  std::unordered_map<const c10::StorageImpl*, Given> given_;
};

}  // namespace cleave
