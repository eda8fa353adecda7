#pragma once

#include <vector>

#include "cost/problem.h"

namespace cleave {

/// The states of a dynamic program that adds stage after stage: which devices are already used. State 0 means none, and
/// no transition leads to a lower state.
struct DeviceUses {
  struct Transition {
    std::size_t from;
    std::size_t to;
    DeviceId device;
  };

  std::size_t states = 1;
  std::vector<std::vector<Transition>> transitions;  ///< By kind of device.
  /// Set if counting each kind's used devices needs too many states. Devices are then taken in order, or skipped.
  bool in_sequence = false;
};

/// Each device takes one stage. One without a memory limit takes any number if it may, and if that costs no balance
/// or the others have only one each.
DeviceUses device_uses(const Problem& problem, const DeviceKinds& kinds);

}  // namespace cleave
