#pragma once

#include <cleave/plan.h>

#include "cli/commands.h"

namespace cleave::cli {

/// Writes the page, the DOT and the trace that the flags ask for. Returns the plan as JSON, or as a table with a line
/// for each of those files and of the ones already `written`.
std::string present(const Plan& plan, const Options& options, std::vector<std::string> written);

}  // namespace cleave::cli
