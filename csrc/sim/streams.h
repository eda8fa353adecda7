#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace cleave::sim {

inline constexpr int kDeviceCount = 16;

/// Throws unless sim:`index` exists.
void check_index(std::int64_t index);

/// The device that this thread allocates on.
c10::DeviceIndex& current_device();

bool is_in_cuda_mode();

class Queue;

/// A point in a stream, as an event records it. The default one has always been passed.
struct Marker {
  Queue* queue = nullptr;
  std::uint64_t count = 0;  ///< Of the pieces of work before it.

  [[nodiscard]] bool is_passed() const;
  /// Blocks this thread until it is.
  void wait() const;
};

/// The work of one stream. A thread of its own does it in order, and starts when there is first some.
class Queue {
 public:
  Queue(c10::DeviceIndex device, c10::StreamId id) : device_(device), id_(id) {}

  /// Whether kernels wait here. Otherwise each runs on its caller's thread, once the queue is empty.
  [[nodiscard]] bool defers_kernels() const { return id_ != 0 || is_in_cuda_mode(); }

  /// If `work` throws, the device fails for good.
  void push(std::function<void()> work);

  /// Holds back all later work until the marker is passed.
  void push_wait(Marker marker);

  [[nodiscard]] Marker mark() { return {this, pushed_}; }

  /// Blocks until all work so far is done. Throws if the device has failed.
  void finish();

  /// Throws if the device has failed.
  void check_health() const;

 private:
  friend struct Marker;

  void serve();
  void free_finished();

  c10::DeviceIndex device_;
  c10::StreamId id_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> waiting_;
  /// Work holds tensors, and to free one may take Python's lock. So the callers' threads free it, and not the queue's.
  std::deque<std::function<void()>> finished_;
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::uint64_t> freed_ = 0;
};

Queue& queue_of(c10::Stream stream);
Queue& current_queue(c10::DeviceIndex device);

/// This thread's stream on a device.
c10::Stream current_stream(c10::DeviceIndex device);
void set_current_stream(c10::Stream stream);

/// The next of a device's 32 pooled streams of that priority.
c10::Stream pooled_stream(c10::DeviceIndex device, bool is_urgent);

/// Blocks until all the streams of a device have done their work so far. It frees nothing and throws nothing.
void wait_for_device(c10::DeviceIndex device);

/// Like `Queue::finish`, for all the streams of a device.
void finish_device(c10::DeviceIndex device);

}  // namespace cleave::sim
