#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <vector>

namespace cleave {

/// Events after the work that a segment has queued on accelerators. Null where there are none.
using Events = std::shared_ptr<const std::vector<c10::Event>>;

/// A stream on each of some CUDA devices. A segment needs one on each, because a copy between two devices runs on the
/// sender's. Without such devices, nothing here does anything.
class Streams {
 public:
  Streams() = default;
  /// Urgent ones come from another pool than the stages' and NCCL's own, which wraps around after 32.
  static Streams fresh(const std::vector<c10::Device>& devices, bool urgent = false);
  /// This thread's.
  static Streams current(const std::vector<c10::Device>& devices);

  [[nodiscard]] const std::vector<c10::Stream>& all() const { return streams_; }

  /// Later work on these streams waits for the marks. The host does not.
  void wait_for(const Events& events) const;

  /// Keeps the allocator from reusing a value's memory before the work on these streams is done.
  void hold(const c10::IValue& value) const;

  [[nodiscard]] Events mark() const;

  /// The host waits.
  void finish() const;

 private:
  std::vector<c10::Stream> streams_;
};

}  // namespace cleave
