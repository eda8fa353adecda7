#pragma once

#include <functional>

#include "cost/problem.h"

namespace cleave {

/// The room that a search may use by its estimate of memory. Where a result turns out to need more than a device has,
/// the estimate was too low there, so the search runs again with less room.
class MemoryBudget {
 public:
  enum class Backoff : std::uint8_t {
    kWholeExcess,  ///< For a search that has one result in each round.
    kHalfExcess,   ///< For one that has many, and may meet one that fits in between. No step takes over a quarter.
  };

  MemoryBudget(const DeviceBytes& capacities, Backoff backoff)
      : capacities_(capacities), room_(capacities), room_at_start_(capacities), backoff_(backoff) {}

  [[nodiscard]] const DeviceBytes& capacities() const { return capacities_; }
  [[nodiscard]] const DeviceBytes& room() const { return room_; }

  /// Whether a result that takes `actual` fits. If not, the room shrinks below what `estimate` gives for that result.
  bool admit(const DeviceBytes& actual, const std::function<DeviceBytes()>& estimate);

  /// Calls `attempt` with the round's number, and again for as long as that shrinks the room, up to `most_rounds`
  /// times.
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
