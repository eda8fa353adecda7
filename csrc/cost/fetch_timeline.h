#pragma once

#include "cost/lowering.h"

namespace cleave {

/// The nominal rate at which weights are read from the model's file, in bytes a second.
inline constexpr double kFileBandwidth = 2e9;

/// The requests that share each fetch: for throughput those in flight, and otherwise one.
double sharers_of(const Lowering& lowering);

/// For a placement of the operators: when the copies of offloaded weights start, and how long their readers wait.
///
/// Each device's link carries one fetch at a time, in the order of their readers. A fetch starts before the earliest
/// operator from which the device has room for it. With room for two of the weights of three layers:
///
///   link     |-w1-|-w2-|   |-w3-|
///   device        |--op1---|--op2---|--op3---|      Only op1 waits. w3 takes the room that op1 leaves.
///
/// A link stands still while the host computes or an activation is sent, as they compete for the host's memory. For
/// throughput it moves only in its own device's time, as a pipeline leaves that device no other.
class FetchTimeline {
 public:
  /// What one weight costs if it is offloaded.
  struct Candidate {
    WeightId weight{};
    DeviceId reader = kNone<DeviceId>;  ///< The one device that reads it. None if there are several.
    Bytes bytes = 0;                    ///< What it takes there, if it is resident.
    Seconds time = 0;                   ///< Of all its copies from the host.
    bool is_awaited = false;            ///< A copy of it cannot start ahead of its reader.
    bool is_read_on_host = false;
  };

  /// Where a weight is kept: on the device that reads it, on another, or in the model's file.
  struct Home {
    DeviceId device;
    bool in_file = false;
    bool operator==(const Home&) const = default;
  };
  using Homes = std::vector<Home>;  ///< One for each candidate.

  struct Outcome {
    DeviceBytes spare{};  ///< The least that each device has free without any early start. Below zero, it does not fit.
    IdVector<DeviceId, Seconds> waits{};
    Seconds link_time = 0;
  };

  /// The candidates are the lowering's offloaded weights. `placement` gives all but their homes and fetches.
  FetchTimeline(const Lowering& lowering, const Placement& placement, const Costs& costs);

  [[nodiscard]] const std::vector<Candidate>& candidates() const { return candidates_; }
  /// The time of all operators that are not on the host.
  [[nodiscard]] Seconds work() const { return work_; }
  /// Roughly what `schedule` costs, in the search's steps.
  [[nodiscard]] std::size_t steps() const { return (slots_.size() * targets_.size()) + (8 * copies_.size()); }

  /// Leaves a device less room from now on, for what only the exact memory shows.
  void withhold(DeviceId device, Bytes bytes) { room_[device] -= bytes; }

  /// Whether the homes fit, if no fetch starts ahead. With `only`, it looks at just that device.
  bool fits(const Homes& homes, DeviceId only = kNone<DeviceId>);
  /// Starts each fetch as early as there is room, if all fits.
  const Outcome& schedule(const Homes& homes);
  /// The waits of the latest schedule, if the links were slower by this factor.
  const IdVector<DeviceId, Seconds>& waits_with(double slowness);
  /// Writes the homes and their schedule into a placement.
  void apply(const Homes& homes, Placement& placement);

 private:
  /// An operator, with the steps after it that take no time.
  struct Slot {
    TaskId task;
    DeviceId device;
    std::uint32_t block;
    Seconds time = 0;
    bool may_start = false;  ///< Fetches can start just before it.
  };

  /// One copy of a weight, which lives from one slot to another.
  struct Copy {
    std::size_t candidate;
    DeviceId to;
    Bytes bytes;
    double count;  ///< How often it is made for each call of the plan. Zero in a branch that is not taken.
    std::size_t first;
    std::size_t last;
    std::size_t earliest = 0;  ///< If it is fetched anew: the slot after that of the copy before.
  };

  /// The copies that one slot waits for.
  struct Group {
    std::size_t slot;
    std::size_t earliest;  ///< The first slot before which it may start, were there room.
    std::size_t first_copy;
    std::size_t end_copy;
    // Of the latest schedule.
    Bytes bytes = 0;
    Seconds time = 0;
    std::size_t start = 0;
    Seconds arrival = 0;
    Seconds wait = 0;
  };

  std::vector<std::size_t> add_slots(const Placement& placement, const Costs& costs);
  void add_copies(const Placement& placement, const std::vector<std::size_t>& slot_of);
  void add_groups();
  void add_needs(const Placement& placement, const std::vector<std::size_t>& slot_of);
  [[nodiscard]] Seconds time_of(const Copy& copy, const Home& home) const;
  void start_early(const Homes& homes);

  const Lowering& lowering_;
  std::vector<Candidate> candidates_;
  std::vector<Slot> slots_;
  std::vector<Copy> copies_;  ///< By first slot.
  std::vector<Group> groups_;
  std::vector<DeviceId> targets_;                ///< The devices that read any candidate.
  IdVector<DeviceId, std::vector<Bytes>> need_;  ///< For each target and slot: the activations.
  DeviceBytes room_;                             ///< For those, the candidates and their copies.
  Seconds work_ = 0;

  IdVector<DeviceId, std::vector<Bytes>> free_;
  std::vector<std::size_t> ahead_;  ///< The groups that start before their own slots, by device and then in order.
  Outcome outcome_;
};

}  // namespace cleave
