#pragma once

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/executor/streams.h"
#include "runtime/transport/message.h"

namespace cleave {

/// A c10d backend, such as NCCL, that sends the tensors of one device type directly, with no copy to the host.
struct DeviceBackend {
  c10::intrusive_ptr<c10d::Backend> backend{};
  /// The sender's first device of that type, and the receiver's. NCCL binds a pair of ranks to one pair of devices.
  c10::Device leaving = c10::kCPU;
  c10::Device landing = c10::kCPU;
};

/// One direction of the link between two ranks, used by one thread. Calls block, and throw if the other end is gone.
class Channel {
 public:
  Channel(c10::intrusive_ptr<c10d::Backend> gloo, int peer, DeviceBackend device_backend)
      : gloo_(std::move(gloo)), peer_(peer), device_backend_(std::move(device_backend)) {}

  void send(const Message& message);
  /// Waits for the next message. Its tensors are on the host, or on `landing` if the device backend carried them.
  Message receive();

  /// Makes the present call and all later ones throw. Any thread may call it.
  void abort();

 private:
  enum class Way : std::uint8_t { kOut, kIn };

  /// The channel's own stream. On a shared one, a receive queues behind a send, so two ranks that both send would hang.
  const Streams& streams_on(c10::Device device);
  void carry(Way way, const at::Tensor& dense, bool by_device_backend = false);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  int peer_;
  DeviceBackend device_backend_;
  std::optional<Streams> streams_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> work_;
  bool work_is_by_device_backend_ = false;
  std::atomic<bool> aborted_ = false;
};

}  // namespace cleave
