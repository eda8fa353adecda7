#pragma once

#include <functional>

#include "cost/problem.h"

namespace cleave {

/// What an exhaustive search found.
struct ExactResult {
  std::optional<Solution> better{};  ///< The best that it met below the known value.
  Seconds bound = 0;                 ///< Zero, if the steps ran out.
};

/// Branch and bound over all solutions that fit by `least`. Only those that `accepts` takes count as found, but the
/// bound covers the others too. `known` is the value of some solution, or kForever.
ExactResult branch_and_bound(const Problem& problem, Seconds known, const std::function<bool(const Solution&)>& accepts,
                             std::size_t steps);

}  // namespace cleave
