#pragma once

#include <ATen/core/ivalue.h>

#include <set>
#include <unordered_map>

#include "graph/task_graph.h"

namespace cleave {

/// Records a run of a method as a task graph's values and steps, and tracks which value each live tensor is.
class Recorder {
 public:
  explicit Recorder(TaskGraph& graph) : graph_(graph) {}

  /// Starts a step, which is one execution of a task. Later calls record into this step.
  Step& begin(TaskId task);
  [[nodiscard]] Step& step() { return graph_.steps.back(); }
  [[nodiscard]] std::size_t step_index() const { return graph_.steps.size() - 1; }
  void set_untaken(bool untaken) { untaken_ = untaken; }
  [[nodiscard]] bool untaken() const { return untaken_; }

  /// The value for a tensor. An unknown tensor gets a new value with no maker, which counts as being on the host.
  ValueId value_of(const at::Tensor& tensor);
  void identify(const at::Tensor& tensor, ValueId value);
  void identify_weight(const at::Tensor& tensor, WeightId weight);

  /// Adds a second value for the same tensor. Copies of the first do not count for it, so it is transferred anew.
  ValueId rename(const at::Tensor& tensor, bool is_attribute = false);

  void use(ValueId value, Use::Kind kind) { use_at(step_index(), value, kind); }
  /// Keeps the tensors in a value alive until the present step, or until an earlier one.
  void hold(const c10::IValue& value) { hold_at(step_index(), value); }
  void hold_at(std::size_t step, const c10::IValue& value);

  /// Records that the step's operator got the tensor `given` for `value`. A result on that storage is a view of it.
  void give(const at::Tensor& given, ValueId value);

  /// Records the tensors in `result` as made by this step. Returns the bytes of new storage; views add none.
  Bytes make(const c10::IValue& result);

  /// Records memory that outlives the step but is not one of its results, such as what autograd saves.
  void make_hidden(Bytes bytes);

  /// Whether a plain tensor of the present step is a weight, or a view of one.
  [[nodiscard]] bool is_weight(const at::Tensor& tensor) const;

  /// Moves the present step to the device of a tensor's storage, unless that is a weight's.
  void run_beside(const at::Tensor& tensor);

  /// Drops the steps of a call, from `first_step` on, to record the next. The tensors that the call left in `state`
  /// count on their makers' devices throughout the next.
  void start_over(std::size_t first_step, ValueId first_value, const c10::IValue& state);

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

  void use_at(std::size_t step, ValueId value, Use::Kind kind);

  TaskGraph& graph_;
  bool untaken_ = false;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::unordered_map<ValueId, TaskId> earlier_makers_;  ///< For the storages that were made before `start_over`.
  std::set<ValueId> left_over_;  ///< Those among them that the state had at the latest `start_over`.
  std::size_t sweep_at_ = 0;
  std::unordered_map<const c10::StorageImpl*, Given> given_;
};

}  // namespace cleave
