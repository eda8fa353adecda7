// Copies between devices, and the links that they take their time on.

#include <ATen/MemoryOverlap.h>
#include <ATen/core/grad_mode.h>
#include <cleave/sim.h>

#include <array>
#include <chrono>
#include <thread>

#include "sim/backend.h"
#include "sim/host_view.h"
#include "sim/streams.h"

namespace cleave::sim {
namespace {

using LinkClock = std::chrono::steady_clock;

/// Each device has one link in each direction, which carries one copy at a time.
class Links {
 public:
  void set(std::optional<double> bandwidth, double latency) {
    const std::scoped_lock lock(mutex_);
    seconds_per_byte_ = bandwidth ? 1 / *bandwidth : 0;
    latency_ = latency;
    take_time_ = seconds_per_byte_ > 0 || latency > 0;
  }

  [[nodiscard]] bool take_time() const { return take_time_; }

  /// Books the links for a copy. Returns when it starts and when it ends.
  std::pair<LinkClock::time_point, LinkClock::time_point> book(c10::Device from, c10::Device to, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    LinkClock::time_point host;  // The host's end is never busy.
    LinkClock::time_point& sending = is_sim(from) ? sending_until_[from.index()] : host;
    LinkClock::time_point& receiving = is_sim(to) ? receiving_until_[to.index()] : host;
    const LinkClock::time_point start = std::max({LinkClock::now(), sending, receiving});
    const std::chrono::duration<double> time(latency_ + (seconds_per_byte_ * static_cast<double>(bytes)));
    sending = receiving = start + std::chrono::duration_cast<LinkClock::duration>(time);
    return {start, sending};
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> take_time_ = false;
  double seconds_per_byte_ = 0;
  double latency_ = 0;
  std::array<LinkClock::time_point, kDeviceCount> sending_until_{};
  std::array<LinkClock::time_point, kDeviceCount> receiving_until_{};
};

Links& links() {
  static auto* const all = new Links();
  return *all;
}

/// One copy, between the host's forms of two tensors.
struct Copy {
  at::Tensor target;
  at::Tensor source;
  c10::Device to;
  c10::Device from;
  std::vector<c10::Storage> kept;

  void operator()() const {
    if (from == to || !links().take_time() || target.numel() == 0) {
      target.copy_(source);
      return;
    }
    // The bytes move half way through, so a reader that does not wait misses them, and moving them adds no time.
    const auto [start, end] = links().book(from, to, target.numel() * target.element_size());
    std::this_thread::sleep_until(start + ((end - start) / 2));
    target.copy_(source);
    std::this_thread::sleep_until(end);
  }
};

}  // namespace

void set_link(std::optional<double> bandwidth, double latency) {
  constexpr double kLongestLatency = 3600;
  TORCH_CHECK(bandwidth.value_or(1) >= 1 && latency >= 0 && latency <= kLongestLatency,
              "a link needs a bandwidth in bytes a second, such as 2.5e10, and a latency in seconds, such as 1e-5");
  links().set(bandwidth, latency);
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  const at::NoGradGuard no_grad;
  HostView view;
  Copy work{view.to_host(self), view.to_host(source), self.device(), source.device(), view.storages_to_keep()};
  // A copy between two devices runs on the stream of its source, and that of its target waits for it.
  Queue& queue = current_queue((is_sim(work.from) ? work.from : work.to).index());
  Queue& receiver = is_sim(work.to) ? current_queue(work.to.index()) : queue;
  const bool involves_host = !is_sim(work.from) || !is_sim(work.to);
  const bool has_queues = queue.defers_kernels() || receiver.defers_kernels();
  const bool returns_early = non_blocking ? has_queues || links().take_time() : has_queues && !involves_host;
  if (!returns_early) {
    queue.finish();
    receiver.finish();
    work();
    return self;
  }
  queue.check_health();
  at::assert_no_internal_overlap(work.target);
  at::assert_no_partial_overlap(work.target, work.source);
  // As on CUDA, the caller may overwrite a source on the host at once.
  work.source = (is_sim(work.from) ? work.source : work.source.clone()).expand_as(work.target);
  queue.push_wait(receiver.mark());
  queue.push(std::move(work));
  receiver.push_wait(queue.mark());
  return self;
}

}  // namespace cleave::sim
