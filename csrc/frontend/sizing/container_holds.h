#pragma once

#include <map>
#include <unordered_map>

#include "frontend/sizing/container_edits.h"
#include "frontend/sizing/recorder.h"

namespace cleave {

/// Records how long containers keep their tensors alive, with about one use for each tensor and container.
///
/// A tensor lives until its last use, and the steps of one top-level task run in a fixed order. So of all the steps
/// there that use a container, only the last needs to list its tensors. An element that leaves the container earlier is
/// listed at that moment:
///
///   step              holds
///   out = [a]         a, as an operand
///   out.append(b)     b, as an operand
///   out[0] = c        c, as an operand; a, which leaves
///   len(out)          c and b, added when no later step can use `out`
class ContainerHolds {
 public:
  explicit ContainerHolds(Recorder& recorder) : recorder_(recorder) {}

  /// Keeps the tensors in a value alive until the present step.
  void hold(const c10::IValue& value) { hold_until(value, recorder_.step_index()); }

  /// Notes that the present step has put all of `part`'s elements into the list `whole`, which so holds them for it.
  void hand_over(const c10::IValue& part, const c10::IValue& whole);

  /// Keeps elements that have left a container alive until its latest use so far.
  void hold_removed(const c10::IValue& container, const std::vector<c10::IValue>& elements);

  /// Lists the tensors of the containers that the program has dropped, and frees those. Takes amortized constant time.
  void release_dropped();

  /// Lists the tensors of all containers. To be called at the end of each top-level task.
  void release_all();

 private:
  /// A container whose tensors are yet to be listed.
  struct Pending {
    c10::IValue container;
    std::size_t step = 0;  ///< Of its latest use.
    bool is_handed_over = false;
  };

  void hold_until(const c10::IValue& value, std::size_t step);
  void release(std::size_t number);

  Recorder& recorder_;
  std::map<std::size_t, Pending> pending_;  ///< Numbered as they came, so that two runs record their uses alike.
  std::unordered_map<const void*, std::size_t> numbers_;
  std::size_t next_number_ = 0;
  std::size_t calls_since_sweep_ = 0;
};

}  // namespace cleave
