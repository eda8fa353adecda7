#pragma once

#include <vector>

#include "cost/problem.h"

namespace cleave {

/// Which devices a row of stages has used up, as the states of a dynamic program. State 0 is none, and no step
/// leads to a lower state.
struct DeviceUses {
  struct Transition {
    std::size_t from;
    std::size_t to;
    DeviceId device;
  };

  std::size_t states = 1;
  std::vector<std::vector<Transition>> transitions;  ///< By kind of device.
  /// With too many kinds to count each, devices are used in their order, and any may be passed over.
  bool in_sequence = false;
};

/// Each device takes one stage. For latency, one without a limit takes any number, where the problem allows it.
DeviceUses device_uses(const Problem& problem, const DeviceKinds& kinds);

}  // namespace cleave
