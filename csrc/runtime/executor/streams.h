#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <vector>

namespace cleave {

/// Events recorded after the work that a segment has queued. Null if it has no streams.
using Events = std::shared_ptr<const std::vector<c10::Event>>;

/// One stream on each of a set of devices that behave as CUDA's do. A segment needs one per device, because a copy
/// between two devices runs on the source device's stream. With no devices, every method does nothing.
class Streams {
 public:
  Streams() = default;
  /// Streams from a pool that repeats after 32. `urgent` uses the high-priority pool, apart from stages and NCCL.
  static Streams fresh(const std::vector<c10::Device>& devices, bool urgent = false);
  /// This thread's current stream on each device.
  static Streams current(const std::vector<c10::Device>& devices);

  [[nodiscard]] const std::vector<c10::Stream>& all() const { return streams_; }

  /// Makes later work on these streams wait for the events. The host does not block.
  void wait_for(const Events& events) const;

  /// Keeps the allocator from reusing a value's memory before the work on these streams is done.
  void hold(const c10::IValue& value) const;

  [[nodiscard]] Events record() const;

  /// Blocks the host until all work queued on these streams is done.
  void finish() const;

  /// Like `finish`, but returns the error of a device that has failed for good, as after an assert in a kernel.
  [[nodiscard]] std::exception_ptr find_fatal_error() const;

 private:
  std::vector<c10::Stream> streams_;
};

}  // namespace cleave
