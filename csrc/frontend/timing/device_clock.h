#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// `times` must not be empty.
Seconds median(std::vector<Seconds> times);

/// Times calls up to the end of the work that they queue on a device, less the time that the clock itself takes.
class DeviceClock {
 public:
  explicit DeviceClock(c10::Device device);

  [[nodiscard]] Seconds time(const std::function<void()>& call) const;

 private:
  void wait() const;

  at::Tensor token_;
  Seconds own_time_ = 0;
};

}  // namespace cleave
