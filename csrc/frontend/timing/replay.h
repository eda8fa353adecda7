#pragma once

#include <vector>

#include "frontend/sizing/node_runner.h"
#include "frontend/timing/device_clock.h"

namespace cleave {

/// Times quick operators again, one right after another, as a real call runs them.
///
/// A quick operator that is timed alone can take twice its real time. The profiler's own work before it, and above all
/// the copies of its inputs, push its code and data out of the processor's caches and let its threads fall asleep. On
/// an accelerator, the wait for its end also keeps the launch of the next from overlapping with it.
class Replay {
 public:
  struct Call {
    TaskId task;
    torch::jit::Node* node;
    torch::jit::Stack inputs;  ///< On the device. The operator may write to them.
    Seconds time;
  };

  /// Whether an operator that took this long alone is worth a replay.
  static bool is_quick(Seconds time);

  void add(Call call);
  [[nodiscard]] bool is_empty() const { return calls_.empty(); }

  /// Whether the calls so far are enough to be replayed, or hold so much memory that they must be.
  [[nodiscard]] bool is_full() const;

  /// Replays the calls and returns them with their new times. They keep the old ones if one of them fails, as an
  /// operator may that has changed the shape of its input.
  std::vector<Call> finish(const DeviceClock& clock, NodeRunner& runner);

 private:
  std::vector<Call> calls_;
  Seconds time_ = 0;
  Bytes bytes_ = 0;
};

}  // namespace cleave
