#pragma once

#include <cleave/plan.h>

#include "support/json.h"

namespace cleave {

/// An answer for programs, and the same for people.
struct Report {
  Json json;
  std::string text;
};

/// Why the nodes are where they are, which operators forced a fallback, and the plan's advice. With `names`, of
/// modules, nodes or operators, it tells only the first, of those. Throws, with the nearest, for a name that the plan
/// lacks.
Report explain(const Plan& plan, const std::vector<std::string>& names);

/// "with 1.4 MiB more on gpu0, the latency would be 2.1 ms: 30% less".
std::string describe_advice(const Plan& plan, const Plan::Advice& advice);

}  // namespace cleave
