#pragma once

#include <unordered_map>
#include <vector>

#include "frontend/analysis.h"
#include "frontend/sizing/recorder.h"
#include "frontend/sizing/run.h"
#include "ir/values.h"

namespace cleave {

/// The values of one method while it is sized. Attributes and constants appear on first use, as private copies.
class Frame {
 public:
  struct Binding {
    c10::IValue value;
    /// The id under which its tensor was last transferred, with the tensor's own id and the write count at that time.
    ValueId sent = kNone<ValueId>;
    ValueId sent_root = kNone<ValueId>;
    std::size_t sent_after = 0;
    bool bounded = false;  ///< The value was computed from a size that is only an upper bound.
  };

  using Bindings = std::vector<std::pair<const jit::Value*, Binding>>;

  /// In a run with data, weights keep their data, and only those that the method writes to are duplicated.
  Frame(const Analysis& analysis, const MethodAnalysis& method, const RunOptions& options, Recorder& recorder);

  Binding& operator[](const jit::Value* value);
  void bind(const jit::Value* value, c10::IValue content, bool bounded);
  void drop(const jit::Value* value);

  /// The id under which a value's tensor is transferred. It is new after each write, which outdates earlier copies.
  ValueId name_to_send(const jit::Value* value);
  void note_write(const jit::Value* value) { ++writes_[method_.aliases.alias_set(value)]; }
  void outdate_all_copies() { ++autograd_events_; }

  /// Rebinds those of `values` that are `at_risk` to copies without data, which an untaken branch may change. Returns
  /// the bindings to `restore`.
  Bindings swap_for_shapes(const std::vector<jit::Value*>& values,
                           const std::unordered_set<const jit::Value*>& at_risk);
  void restore(Bindings bindings);

 private:
  at::Tensor stand_in(const at::Tensor& tensor);

  const Analysis& analysis_;
  const MethodAnalysis& method_;
  Recorder& recorder_;
  bool with_data_;
  ExampleValues* example_values_;
  std::unordered_set<const c10::StorageImpl*> written_;
  StorageMover mover_;
  DeepCopy state_;
  std::unordered_map<const jit::Value*, Binding> bindings_;
  std::unordered_map<AliasSetId, std::size_t> writes_;  ///< The writes so far, by alias set.
  std::size_t autograd_events_ = 0;
};

}  // namespace cleave
