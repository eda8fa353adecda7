#pragma once

#include "frontend/analysis.h"
#include "frontend/sizing/recorder.h"

namespace cleave {

/// Records the cache of one method: the arguments that it takes from an earlier call, and the results that replace
/// them.
///
/// Each tensor of the cache lives on between calls, as a weight does, and so becomes one: it has a home, beside the
/// operator that makes it, and takes its largest size there at all times. For `k = cat([cache["k"], new])`:
///
///   cache['k']   a weight with the size of `k`, which `cat` reads
///   k            an activation until the exit, as the caller still holds the old one
///
/// If the caller donates its arguments, `k` takes over the old one's room once that is freed. It then counts as an
/// activation only until both have had their last use.
class CacheRecorder {
 public:
  CacheRecorder(const AnalysisOptions& options, const MethodAnalysis& method, TaskGraph& graph, Recorder& recorder)
      : options_(options), method_(method), graph_(graph), recorder_(recorder), first_value_(graph.values.next_id()) {}

  /// Notes the method's input at this position, which the recorder already knows. Returns whether it is a cache.
  bool note_argument(std::size_t input, const c10::IValue& value);
  /// The same for a field of the result, in the step of the method's exit.
  bool note_result(std::size_t field, const c10::IValue& value);

  /// Adds the weights. Call it after the exit's step.
  void finish();

 private:
  struct Slot {
    std::string name;
    ValueId taken = kNone<ValueId>;
    ValueId returned = kNone<ValueId>;
    Bytes bytes = 0;
  };

  void note(const std::string& name, const c10::IValue& value, ValueId Slot::* role);
  WeightId add_weight(const Slot& slot, TaskId user);
  void hand_room_over();
  [[nodiscard]] ValueId storage_of(ValueId value) const;

  const AnalysisOptions& options_;
  const MethodAnalysis& method_;
  TaskGraph& graph_;
  Recorder& recorder_;
  ValueId first_value_;
  std::vector<Slot> slots_;
  std::unordered_map<std::string, std::size_t> by_name_;
};

/// Gives the cache the same room in the graphs of all the examples: the most that any of them needs.
void share_cache(TaskGraph& graph, std::vector<TaskGraph>& others);

}  // namespace cleave
