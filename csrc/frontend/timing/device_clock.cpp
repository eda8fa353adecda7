#include "frontend/timing/device_clock.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <chrono>

namespace cleave {

Seconds median(std::vector<Seconds> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

DeviceClock::DeviceClock(c10::Device device) : token_(at::zeros({1}).to(device)) {
  constexpr std::size_t kIdleCalls = 15;
  std::vector<Seconds> idle(kIdleCalls);
  for (Seconds& each : idle) {
    each = time([] {});
  }
  own_time_ = median(idle);
}

Seconds DeviceClock::time(const std::function<void()>& call) const {
  wait();
  const auto start = std::chrono::steady_clock::now();
  call();
  wait();
  return std::max(0.0, std::chrono::duration<Seconds>(std::chrono::steady_clock::now() - start).count() - own_time_);
}

/// A copy to the host waits for what was queued before it, on any backend.
void DeviceClock::wait() const {
  if (!token_.is_cpu()) {
    static_cast<void>(token_.cpu());
  }
}

}  // namespace cleave
