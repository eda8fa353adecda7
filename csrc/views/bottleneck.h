#pragma once

#include <cleave/plan.h>

#include <string>

namespace cleave {

/// One sentence on what takes the most time, a device or the transfers, with the slowest node or transfer of that.
/// Empty if nothing takes any time.
std::string bottleneck(const Plan& plan);

}  // namespace cleave
