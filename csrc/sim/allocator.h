#pragma once

#include <c10/core/Allocator.h>

#include "sim/streams.h"

namespace cleave::sim {

c10::Allocator* allocator();

/// Makes host memory a simulated device's: as it is, or in CUDA mode by a copy on the current stream. Throws if that
/// would exceed the device's memory cap.
c10::DataPtr adopt(c10::DataPtr host, std::size_t bytes, c10::DeviceIndex device);

/// Whether memory is a block of a segment. Such memory may be freed while queued work still uses it.
bool is_in_a_segment(const c10::DataPtr& data);

/// Keeps a block from being used again before the work that `stream` has when it is freed is done.
void record_stream(const c10::DataPtr& data, c10::Stream stream);

}  // namespace cleave::sim
