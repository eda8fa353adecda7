// The simulated devices' streams and events, as LibTorch reaches them.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "sim/allocator.h"

namespace cleave::sim {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  Marker marker;
  std::shared_ptr<Clock::time_point> time;  ///< When the stream got there. Null if nobody asked for times.
};

c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : current_device();
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return c10::kPrivateUse1; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  [[nodiscard]] c10::Device getDevice() const override { return {c10::kPrivateUse1, current_device()}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device() = device.index(); }

  void setDevice(c10::Device device) const override {
    check_index(device.index());
    current_device() = device.index();
  }

  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override { return current_stream(index_of(device)); }

  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {c10::kPrivateUse1, index_of(device)});
  }

  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    return pooled_stream(index_of(device), is_urgent);
  }

  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pooled_stream(index_of(device), priority < 0);
  }

  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = getStream(stream.device());
    set_current_stream(stream);
    return old;
  }

  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return queue_of(stream).mark().is_passed();
  }
  void synchronizeStream(const c10::Stream& stream) const override { queue_of(stream).finish(); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    finish_device(device < 0 ? current_device() : device);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (*handle == nullptr) {
      *handle = new Event();
    }
    Event& event = *static_cast<Event*>(*handle);
    Queue& queue = queue_of(stream);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      event.time = std::make_shared<Clock::time_point>(Clock::now());
      if (!queue.mark().is_passed()) {
        queue.push([time = event.time] { *time = Clock::now(); });
      }
    }
    event.marker = queue.mark();
  }

  void block(void* event, const c10::Stream& stream) const override { queue_of(stream).push_wait(marker_of(event)); }
  bool queryEvent(void* event) const override { return marker_of(event).is_passed(); }

  void synchronizeEvent(void* event) const override {
    const Marker marker = marker_of(event);
    marker.wait();
    if (marker.queue != nullptr) {
      marker.queue->check_health();
    }
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    const auto time_of = [](void* handle) {
      const Event* const event = static_cast<Event*>(handle);
      TORCH_CHECK(event != nullptr && event->time && event->marker.is_passed(), "the event has no time yet");
      return *event->time;
    };
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  static Marker marker_of(void* event) { return event == nullptr ? Marker() : static_cast<Event*>(event)->marker; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace
}  // namespace cleave::sim
