#pragma once

#include <cleave/plan.h>

namespace cleave {

/// The plan as tables of 80 columns. Long ones keep their most important rows.
std::string format_plan(const Plan& plan, bool in_colour);

}  // namespace cleave
