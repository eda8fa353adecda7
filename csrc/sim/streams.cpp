#include "sim/streams.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/env.h>
#include <cleave/sim.h>

#include <array>
#include <thread>

namespace cleave::sim {
namespace {

constexpr c10::StreamId kPooledStreams = 32;

/// Stream 0 is the default one. The pools of ordinary and of urgent streams follow.
struct DeviceStreams {
  std::deque<Queue> queues;
  std::array<std::atomic<std::uint32_t>, 2> handed_out{};
  std::atomic<bool> has_failed = false;
  std::mutex mutex;
  std::string failure;
};

DeviceStreams& streams_of(c10::DeviceIndex device) {
  // Never destroyed, as the queues' threads never end.
  static auto* const devices = [] {
    auto* all = new std::array<DeviceStreams, kDeviceCount>();
    for (int index = 0; index < kDeviceCount; ++index) {
      for (c10::StreamId id = 0; id <= 2 * kPooledStreams; ++id) {
        (*all)[index].queues.emplace_back(static_cast<c10::DeviceIndex>(index), id);
      }
    }
    return all;
  }();
  check_index(device);
  return (*devices)[device];
}

c10::Stream stream_on(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kPrivateUse1, device}, id);
}

c10::StreamId& current_id(c10::DeviceIndex device) {
  thread_local std::array<c10::StreamId, kDeviceCount> ids{};
  check_index(device);
  return ids[device];
}

std::atomic<Mode>& mode() {
  static std::atomic<Mode> current = c10::utils::get_env("CLEAVE_SIM_MODE") == "cuda" ? Mode::kCuda : Mode::kPlain;
  return current;
}

void wait_for_all_devices() {
  for (int index = 0; index < kDeviceCount; ++index) {
    wait_for_device(static_cast<c10::DeviceIndex>(index));
  }
}

}  // namespace

void check_index(std::int64_t index) {
  TORCH_CHECK(index >= 0 && index < kDeviceCount, "there is no sim:", index,
              "; the simulated devices are sim:0 to sim:", kDeviceCount - 1);
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

bool is_in_cuda_mode() {
  return mode() == Mode::kCuda;
}

void set_mode(Mode wanted) {
  wait_for_all_devices();
  for (int index = 0; index < kDeviceCount; ++index) {
    streams_of(static_cast<c10::DeviceIndex>(index)).has_failed = false;
    finish_device(static_cast<c10::DeviceIndex>(index));
  }
  mode() = wanted;
}

bool Marker::is_passed() const {
  return queue == nullptr || queue->done_ >= count;
}

void Marker::wait() const {
  if (!is_passed()) {
    std::unique_lock lock(queue->mutex_);
    queue->changed_.wait(lock, [&] { return is_passed(); });
  }
}

void Queue::push(std::function<void()> work) {
  free_finished();
  const std::scoped_lock lock(mutex_);
  waiting_.push_back(std::move(work));
  if (pushed_++ == 0) {
    [[maybe_unused]] static const int kRegistered = std::atexit(wait_for_all_devices);  // Before LibTorch goes away.
    std::thread(&Queue::serve, this).detach();
  }
  changed_.notify_all();
}

void Queue::push_wait(Marker marker) {
  if (marker.queue != this && !marker.is_passed()) {
    push([marker] { marker.wait(); });
  }
}

void Queue::serve() {
  const c10::InferenceMode any_tensor;  // Lets a kernel write to tensors of either mode.
  const c10::impl::ExcludeDispatchKeyGuard no_versions(c10::DispatchKey::ADInplaceOrView);
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !waiting_.empty(); });
    const std::function<void()>& work = waiting_.front();
    lock.unlock();
    try {
      work();
    } catch (const std::exception& error) {
      DeviceStreams& device = streams_of(device_);
      const auto* const own = dynamic_cast<const c10::Error*>(&error);
      const std::scoped_lock failing(device.mutex);
      if (!device.has_failed) {
        device.failure = own == nullptr ? error.what() : own->msg();
        device.has_failed = true;
      }
    }
    lock.lock();
    finished_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    ++done_;
    changed_.notify_all();
  }
}

void Queue::free_finished() {
  if (freed_ == done_) {
    return;
  }
  std::deque<std::function<void()>> finished;
  const std::scoped_lock lock(mutex_);  // Released before the work is freed.
  finished.swap(finished_);
  freed_ = done_.load();
}

void Queue::finish() {
  mark().wait();
  free_finished();
  check_health();
}

void Queue::check_health() const {
  if (DeviceStreams& device = streams_of(device_); device.has_failed) {
    const std::scoped_lock lock(device.mutex);
    TORCH_CHECK(false, "device-side assert triggered on sim:", static_cast<int>(device_), ": ", device.failure);
  }
}

Queue& queue_of(c10::Stream stream) {
  return streams_of(stream.device_index()).queues.at(stream.id());
}

Queue& current_queue(c10::DeviceIndex device) {
  return streams_of(device).queues[current_id(device)];
}

c10::Stream current_stream(c10::DeviceIndex device) {
  return stream_on(device, current_id(device));
}

void set_current_stream(c10::Stream stream) {
  current_id(stream.device_index()) = stream.id();
}

c10::Stream pooled_stream(c10::DeviceIndex device, bool is_urgent) {
  const int pool = is_urgent ? 1 : 0;
  return stream_on(device, 1 + (pool * kPooledStreams) + (streams_of(device).handed_out[pool]++ % kPooledStreams));
}

void wait_for_device(c10::DeviceIndex device) {
  for (Queue& queue : streams_of(device).queues) {
    queue.mark().wait();
  }
}

void finish_device(c10::DeviceIndex device) {
  for (Queue& queue : streams_of(device).queues) {
    queue.finish();
  }
}

}  // namespace cleave::sim
