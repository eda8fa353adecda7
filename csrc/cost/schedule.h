#pragma once

#include <algorithm>

#include "support/ids.h"

namespace cleave {

/// The one model of when stages run. A single host thread starts them in order. Each then waits for its inputs and for
/// its device, and one on a blocking device holds up the thread until it ends.
///
/// Three independent stages of 2 s, on an asynchronous GPU, on the blocking host, and on the GPU again:
///
///   gpu   |--A--|--C--|
///   host  |--B--|            The latency is 4 s. It would be 6 s if the GPU blocked.
class Schedule {
 public:
  explicit Schedule(std::size_t devices) : free_(devices) {}

  /// When a stage whose inputs are there at `ready` would start.
  [[nodiscard]] Seconds start(DeviceId device, Seconds ready) const { return std::max({ready, host_, free_[device]}); }

  /// Adds the next stage, and returns when it ends.
  Seconds run(DeviceId device, bool blocking, Seconds ready, Seconds duration) {
    const Seconds end = start(device, ready) + duration;
    free_[device] = end;
    if (blocking) {
      host_ = end;
    }
    end_ = std::max(end_, end);
    return end;
  }

  /// When the last stage ends.
  [[nodiscard]] Seconds end() const { return end_; }

  void clear() {
    std::ranges::fill(free_, 0);
    host_ = end_ = 0;
  }

 private:
  IdVector<DeviceId, Seconds> free_;
  Seconds host_ = 0;
  Seconds end_ = 0;
};

}  // namespace cleave
