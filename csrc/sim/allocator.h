#pragma once

#include <c10/core/Allocator.h>

namespace cleave::sim {

inline constexpr int kDeviceCount = 16;

/// The device that this thread allocates on.
c10::DeviceIndex& current_device();

/// Throws unless sim:`index` exists.
void check_index(std::int64_t index);

c10::Allocator* allocator();

/// Counts host memory as a simulated device's, without a copy. Throws if that would exceed the device's memory cap.
c10::DataPtr adopt(c10::DataPtr host, std::size_t bytes, c10::DeviceIndex device);

}  // namespace cleave::sim
