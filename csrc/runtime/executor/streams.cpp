#include "runtime/executor/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {

Streams Streams::fresh(const std::vector<c10::Device>& devices, bool urgent) {
  Streams result;
  for (const c10::Device device : devices) {
    result.streams_.push_back(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, urgent));
  }
  return result;
}

Streams Streams::current(const std::vector<c10::Device>& devices) {
  Streams result;
  for (const c10::Device device : devices) {
    result.streams_.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
  return result;
}

void Streams::wait_for(const Events& events) const {
  for (std::size_t i = 0; events && i < events->size(); ++i) {
    for (const c10::Stream& stream : streams_) {
      (*events)[i].block(stream);
    }
  }
}

void Streams::hold(const c10::IValue& value) const {
  for (const c10::Stream& stream : streams_) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_plain(tensor) && tensor.storage().device() == stream.device()) {
        c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
      }
    });
  }
}

Events Streams::record() const {
  if (streams_.empty()) {
    return nullptr;
  }
  const auto events = std::make_shared<std::vector<c10::Event>>();
  for (const c10::Stream& stream : streams_) {
    events->emplace_back(stream.device_type()).record(stream);
  }
  return events;
}

void Streams::finish() const {
  std::ranges::for_each(streams_, &c10::Stream::synchronize);
}

std::exception_ptr Streams::find_fatal_error() const {
  for (const c10::Stream& stream : streams_) {
    try {
      stream.synchronize();
    } catch (const std::exception& error) {
      return std::make_exception_ptr(
          Error(fmt::format("{} has failed for good, so the pipeline has stopped: {}\n  start the process again; an "
                            "index out of range is "
                            "the usual cause",
                            stream.device().str(), root_cause(error.what()))));
    }
  }
  return nullptr;
}

}  // namespace cleave
