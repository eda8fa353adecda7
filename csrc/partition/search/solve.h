#pragma once

#include <functional>

#include "cost/problem.h"
#include "partition/search/relabel.h"

namespace cleave {

struct SolveOptions {
  /// Starting points from other strategies. The result is no worse than any of them that fits; ties go to the first.
  std::vector<Solution> starts{};
  /// If it is empty, the nodes' loads are taken to be exact.
  TrueMemory true_memory{};
  MoveUnits units{};
  /// The times are noisy measurements, so even an exact optimum must gain `stage_price` for each stage that it adds.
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

/// Looks for a solution that is as quick as `solution`, on the same devices and in no more stages, whose fullest
/// device is less full. It gives back `solution` if it finds none.
Solution even_out(const Problem& problem, Solution solution,
                  const std::function<DeviceBytes(const Solution&)>& true_memory);

}  // namespace cleave
