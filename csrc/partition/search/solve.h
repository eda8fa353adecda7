#pragma once

#include <functional>

#include "cost/problem.h"

namespace cleave {

struct SolveOptions {
  /// Solutions from elsewhere. The result is no worse than any that fits, and of equals it is the first.
  std::vector<Solution> starts{};
  /// What each device truly holds, where the nodes' loads are only estimates.
  std::function<DeviceBytes(const Solution&)> true_memory{};
  /// The times have a profile's noise, so even an optimum must pay for its stages.
  bool is_noisy = false;
};

struct Solved {
  std::optional<Solution> solution{};  ///< Nothing, if the search found none that fits.
  Seconds value = kForever;
  Seconds lower_bound = 0;
};

/// The planner behind `auto`. Without noise it is exact where its steps suffice, and the same problem gives the same
/// result.
Solved solve(const Problem& problem, const SolveOptions& options = {});

}  // namespace cleave
