#pragma once

#include <cleave/error.h>

#include <cstdint>
#include <optional>

/// Simulated devices, sim:0 to sim:15: PyTorch devices on host memory, each with a cap and counters.
/// They exist once the library cleave_sim is loaded. A wrong index throws c10::Error.
namespace cleave::sim {

/// Caps a device, or lifts its cap. An allocation past the cap throws c10::OutOfMemoryError.
CLEAVE_API void set_memory(int index, std::optional<std::int64_t> bytes);

/// The bytes that live tensors hold on a device.
CLEAVE_API std::int64_t allocated_bytes(int index);

/// The most bytes that a device has held since `reset_peaks`.
CLEAVE_API std::int64_t peak_bytes(int index);

/// Sets every device's peak to what it holds now.
CLEAVE_API void reset_peaks();

}  // namespace cleave::sim
