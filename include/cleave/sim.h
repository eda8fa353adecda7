#pragma once

#include <cleave/error.h>

#include <cstdint>
#include <optional>

/// Simulated devices, sim:0 to sim:15: PyTorch devices on host memory, each with a cap and counters.
/// They exist once the library cleave_sim is loaded. A wrong index throws c10::Error.
namespace cleave::sim {

enum class Mode : std::uint8_t {
  kPlain,  ///< A device holds exactly its tensors' bytes, has every kernel, and finishes each call before it returns.
  /// A device takes memory in the segments of CUDA's allocator, lacks the kernels that CUDA lacks, runs all work behind
  /// the host, and fails for good after an error in a kernel.
  kCuda,
};

/// Chooses how all the devices behave from now on, and revives any that has failed. At first they are plain, unless the
/// environment variable CLEAVE_SIM_MODE is "cuda".
CLEAVE_API void set_mode(Mode mode);

/// Makes each copy to or from a device take `latency` seconds, plus its bytes over `bandwidth`, and use no core
/// meanwhile. Without a bandwidth, copies take no longer than the host needs.
CLEAVE_API void set_link(std::optional<double> bandwidth, double latency = 0);

/// Caps a device, or lifts its cap. An allocation past the cap throws c10::OutOfMemoryError.
CLEAVE_API void set_memory(int index, std::optional<std::int64_t> bytes);

/// The bytes that live tensors hold on a device.
CLEAVE_API std::int64_t allocated_bytes(int index);

/// The most bytes that a device has held since `reset_peaks`.
CLEAVE_API std::int64_t peak_bytes(int index);

/// Sets every device's peak to what it holds now.
CLEAVE_API void reset_peaks();

}  // namespace cleave::sim
