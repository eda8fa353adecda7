#pragma once

#include <cleave/device.h>

#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "graph/cuda_memory.h"
#include "support/ids.h"

namespace cleave {

inline constexpr std::int64_t kMostInFlight = 4096;

/// In a `device_map` and among a plan's homes, this stands for the model's file.
inline constexpr std::string_view kDisk = "disk";

inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();
/// No cost may reach this, so that sums of costs stay finite.
inline constexpr Seconds kLongestTime = 1e18;

enum class MemoryModel : std::uint8_t {
  kPeak,      ///< Weights once for each storage, and the most that is live at once.
  kAdditive,  ///< torch.fx's: weights, every node's output, and what nodes read from elsewhere.
};

/// The devices of one plan: those that the user listed ("offered"), then that of the caller's inputs if it is unlisted.
class Devices {
 public:
  /// Checks the list and names the unnamed. `caller` is where the example's inputs are.
  Devices(std::vector<Device> offered, const std::string& caller, MemoryModel model = MemoryModel::kPeak,
          std::int64_t in_flight = 1);

  const Device& operator[](DeviceId id) const { return devices_[id]; }
  [[nodiscard]] std::size_t size() const { return devices_.size(); }
  [[nodiscard]] IdRange<DeviceId> ids() const { return devices_.ids(); }
  [[nodiscard]] IdRange<DeviceId> offered() const { return {DeviceId{}, offered_end_}; }
  [[nodiscard]] DeviceSet offered_set() const { return ~(DeviceSet().set() << index(offered_end_)); }
  [[nodiscard]] bool is_offered(DeviceId id) const { return id < offered_end_; }
  [[nodiscard]] DeviceId caller() const { return caller_; }

  [[nodiscard]] MemoryModel memory_model() const { return memory_model_; }
  [[nodiscard]] std::int64_t in_flight() const { return in_flight_; }

  /// Finds a device by its name in any letter case, or else by PyTorch's spelling, such as "cuda:0". kNone if absent.
  [[nodiscard]] DeviceId find(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> offered_names() const;

  /// The device that takes only what the others cannot, or kNone: a last `cpu` of rank 0 with no limit and no cores.
  [[nodiscard]] DeviceId overflow() const;

  /// The device that keeps offloaded weights, or kNone: a last `cpu` of rank 0 with no cores. It may have a limit.
  [[nodiscard]] DeviceId host() const;

  /// The bytes of its memory that a plan leaves free: those given, or else the default.
  [[nodiscard]] Bytes reserve(DeviceId id) const;

  /// The bytes that a plan may use, or kUnlimited.
  [[nodiscard]] Bytes capacity(DeviceId id) const;
  [[nodiscard]] IdVector<DeviceId, Bytes> capacities() const;
  /// The least `memory` that would give the device this capacity.
  [[nodiscard]] Bytes memory_for(DeviceId id, Bytes capacity) const;

  /// Whether the host thread waits for the device's stages, so that no other stage starts meanwhile.
  [[nodiscard]] bool blocks(DeviceId id) const { return !devices_[id].asynchronous.value_or(is_like_cuda(id)); }

  [[nodiscard]] bool is_like_cuda(DeviceId id) const { return like_cuda_[index(id)]; }

  /// Whether the plan leaves room for the segments of CUDA's allocator.
  [[nodiscard]] bool has_segments(DeviceId id) const {
    const Device& device = devices_[id];
    return device.segments.value_or(is_like_cuda(id) && device.memory >= cuda::kSmallestCard);
  }

  /// The size of the block that the device's allocator hands out for a request of `bytes`.
  [[nodiscard]] Bytes block(DeviceId id, Bytes bytes) const {
    return is_like_cuda(id) ? (bytes + cuda::kGranule - 1) / cuda::kGranule * cuda::kGranule : bytes;
  }

  /// What that block takes of the device's memory.
  [[nodiscard]] Bytes allocation(DeviceId id, Bytes bytes) const {
    return has_segments(id) ? cuda::share_of_segment(block(id, bytes)) : block(id, bytes);
  }

  /// The same devices, with allocators that lose no room in segments.
  [[nodiscard]] Devices without_segments() const;

  /// The same devices, with `extra` more bytes on each that has a limit.
  [[nodiscard]] Devices enlarged(Bytes extra) const;

  /// The same devices, with reserves changed so that each device with a memory limit has the given capacity.
  [[nodiscard]] Devices with_capacities(const IdVector<DeviceId, Bytes>& capacities) const;

 private:
  IdVector<DeviceId, Device> devices_;
  DeviceSet like_cuda_;
  MemoryModel memory_model_;
  std::int64_t in_flight_;
  DeviceId offered_end_{};
  DeviceId caller_ = kNone<DeviceId>;
};

/// A device in the one spelling that plans use: "CUDA" is "cuda:0", and "cpu:0" is "cpu".
std::string canonical_device(std::string_view text);

/// Parses a list of cores such as "0-3,8".
std::vector<std::int64_t> parse_cores(std::string_view text);

/// DEVICE[CORES]@RANK=SIZE, with all but the device optional: "cuda:0=8GiB", "cpu[0-3]", "cuda:0@1".
Device parse_device(std::string_view text);

}  // namespace cleave
