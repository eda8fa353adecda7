#include "runtime/transport/channel.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <c10/core/StreamGuard.h>

#include <cstring>

#include "frontend/machine.h"

namespace cleave {
namespace {

/// A receiver must know a transfer's size in advance. So a message's header goes in a frame of this many int64s, the
/// first of which is the header's length. What does not fit follows in a second transfer, and then come the tensors.
constexpr std::int64_t kFrame = 256;

/// gloo's waits must never time out: it would close the connections to all ranks, and none could be told why.
constexpr std::chrono::hours kForever{24 * 365 * 10};

enum Carriage : std::uint8_t { kUndefined, kHollow, kByGloo, kByDeviceBackend };

std::int64_t numbers_for(std::size_t bytes) {
  return static_cast<std::int64_t>((bytes + sizeof(std::int64_t) - 1) / sizeof(std::int64_t));
}

}  // namespace

const Streams& Channel::streams_on(c10::Device device) {
  if (!streams_) {
    streams_ = behaves_as_cuda(device) ? Streams::fresh({device}, /*urgent=*/true) : Streams();
  }
  return *streams_;
}

void Channel::carry(Way way, const at::Tensor& dense, bool by_device_backend) {
  if (dense.numel() == 0) {
    return;
  }
  const auto check_open = [&] { TORCH_CHECK(!aborted_, "the channel is closed"); };
  check_open();
  std::vector<at::Tensor> flat{dense.as_strided({dense.numel()}, {1}).view(at::kByte)};  // NCCL lacks some dtypes.
  c10d::Backend& backend = by_device_backend ? *device_backend_.backend : *gloo_;
  const int peer = backend.getSize() == 2 ? 1 - backend.getRank() : peer_;  // A group of two numbers its ranks anew.
  const c10::intrusive_ptr<c10d::Work> work =
      way == Way::kOut ? backend.send(flat, peer, 0) : backend.recv(flat, peer, 0);
  {
    const std::scoped_lock lock(mutex_);
    check_open();
    work_ = work;
    work_is_by_device_backend_ = by_device_backend;
  }
  TORCH_CHECK(dense.is_cpu() ? work->wait(kForever) : work->wait(), "the channel is closed");
  if (behaves_as_cuda(dense.device())) {
    Streams::current({dense.device()}).finish();
  }
  const std::scoped_lock lock(mutex_);
  work_.reset();
}

void Channel::abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  if (work_) {
    try {
      if (work_is_by_device_backend_) {
        device_backend_.backend->abort();  // Or NCCL's watchdog would see the failed work, and end the process.
      }
      work_->abort();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): such a backend's own timeout ends the work.
    }
  }
}

void Channel::send(const Message& message) {
  const c10::MultiStreamGuard streams(streams_on(device_backend_.leaving).all());
  std::vector<std::int64_t> head{0,
                                 static_cast<std::int64_t>(message.kind),
                                 message.request,
                                 static_cast<std::int64_t>(message.segment),
                                 static_cast<std::int64_t>(message.failed_segment),
                                 std::ssize(message.tensors),
                                 std::ssize(message.text)};
  std::vector<std::pair<at::Tensor, bool>> loads;
  for (const at::Tensor& tensor : message.tensors) {
    if (!tensor.defined()) {
      head.push_back(kUndefined);
      continue;
    }
    const bool by_device_backend = device_backend_.backend && tensor.device() == device_backend_.leaving;
    head.insert(head.end(), {is_hollow(tensor)   ? kHollow
                             : by_device_backend ? kByDeviceBackend
                                                 : kByGloo,
                             static_cast<std::int64_t>(tensor.scalar_type()),
                             static_cast<std::int64_t>(tensor.device().type()), tensor.device().index(), tensor.dim()});
    head.insert(head.end(), tensor.sizes().begin(), tensor.sizes().end());
    head.insert(head.end(), tensor.strides().begin(), tensor.strides().end());
    if (!is_hollow(tensor)) {
      loads.emplace_back(tensor, by_device_backend);
    }
  }
  const std::int64_t length = head[0] = std::ssize(head) + numbers_for(message.text.size());
  const at::Tensor frame = at::zeros({std::max(length, kFrame)}, at::kLong);
  std::memcpy(std::ranges::copy(head, frame.mutable_data_ptr<std::int64_t>()).out, message.text.data(),
              message.text.size());
  carry(Way::kOut, frame.slice(0, 0, kFrame));
  carry(Way::kOut, frame.slice(0, kFrame));
  for (const auto& [tensor, by_device_backend] : loads) {
    carry(Way::kOut, by_device_backend ? tensor : tensor.cpu(), by_device_backend);
  }
}

Message Channel::receive() {
  const c10::MultiStreamGuard streams(streams_on(device_backend_.landing).all());
  at::Tensor frame = at::zeros({kFrame}, at::kLong);
  carry(Way::kIn, frame);
  frame.resize_({std::max(*frame.const_data_ptr<std::int64_t>(), kFrame)});
  carry(Way::kIn, frame.slice(0, kFrame));

  const std::int64_t* at = frame.const_data_ptr<std::int64_t>() + 1;
  const auto next = [&] { return *at++; };
  const auto next_list = [&](std::int64_t count) { return c10::IntArrayRef(std::exchange(at, at + count), count); };
  Message message{static_cast<Message::Kind>(next()), next(), static_cast<std::size_t>(next()),
                  static_cast<std::size_t>(next())};
  message.tensors.resize(next());
  message.text.resize(next());
  for (at::Tensor& tensor : message.tensors) {
    const std::int64_t carriage = next();
    if (carriage == kUndefined) {
      message.origins.emplace_back(c10::kCPU);
      continue;
    }
    const auto dtype = static_cast<c10::ScalarType>(next());
    const auto type = static_cast<c10::DeviceType>(next());
    const c10::Device origin = message.origins.emplace_back(type, static_cast<c10::DeviceIndex>(next()));
    const c10::IntArrayRef sizes = next_list(next());
    const c10::IntArrayRef strides = next_list(std::ssize(sizes));
    if (carriage == kHollow) {
      tensor = hollow(sizes, dtype, origin);
      continue;
    }
    tensor = at::empty_strided(
        sizes, strides,
        at::TensorOptions(dtype).device(carriage == kByDeviceBackend ? device_backend_.landing : c10::kCPU));
    carry(Way::kIn, tensor, carriage == kByDeviceBackend);
  }
  std::memcpy(message.text.data(), at, message.text.size());
  return message;
}

}  // namespace cleave
