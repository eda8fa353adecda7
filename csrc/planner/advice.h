#pragma once

#include <cleave/plan.h>

#include <functional>

#include "graph/options.h"

namespace cleave {

/// Plans again with more memory on each of the fullest devices, and with support for each of the operators that most
/// often fall back. Returns the changes that made the plan quicker, best first, or else one that changes nothing.
std::vector<Plan::Advice> advise(const Plan& plan, const PlanOptions& config,
                                 const std::function<Plan(const PlanOptions&)>& replan);

}  // namespace cleave
