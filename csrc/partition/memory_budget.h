#pragma once

#include <functional>

#include "cost/problem.h"

namespace cleave {

/// The memory ("room") that a search may fill on each device, going by the memory estimate. If a result's exact memory
/// exceeds a device's capacity, the estimate was too low there, so the search runs again with less room.
class MemoryBudget {
 public:
  enum class Backoff : std::uint8_t {
    kWholeExcess,  ///< Shrinks by the whole excess, for a search with one result in each round.
    kHalfExcess,   ///< Shrinks by half the excess, and a quarter of the room at most, for one with many results.
  };

  MemoryBudget(const DeviceBytes& capacities, Backoff backoff)
      : capacities_(capacities), room_(capacities), room_at_start_(capacities), backoff_(backoff) {}

  [[nodiscard]] const DeviceBytes& capacities() const { return capacities_; }
  [[nodiscard]] const DeviceBytes& room() const { return room_; }

  /// Whether a result that takes `actual` fits. If not, the room shrinks below what `estimate` gives for that result.
  bool admit(const DeviceBytes& actual, const std::function<DeviceBytes()>& estimate);

  /// Calls `attempt(round)`, and repeats while the attempt shrinks the room, up to `most_rounds` times in all.
  void retry(int most_rounds, const std::function<void(int)>& attempt);

  /// Whether the room has shrunk in the present round.
  [[nodiscard]] bool has_shrunk() const { return room_ != room_at_start_; }

 private:
  DeviceBytes capacities_;
  DeviceBytes room_;
  DeviceBytes room_at_start_;
  Backoff backoff_;
};

}  // namespace cleave
