#pragma once

#include <cleave/plan.h>

#include "plan/stage_run.h"
#include "support/json.h"

/// Views of a plan, each made from the plan alone. The page and the DOT graph are members of `Plan`.
namespace cleave {

/// The plan as tables of 80 columns. Long ones keep their most important rows.
std::string format_plan(const Plan& plan, bool in_colour);

/// One report in two forms: JSON for programs, and text for people.
struct Report {
  Json json;
  std::string text;
};

/// Why the nodes are where they are, which operators forced a fallback, and the plan's advice. Given `names` of
/// modules, nodes or operators, it explains only where those are. Throws, with the nearest names, for an unknown name.
Report explain(const Plan& plan, const std::vector<std::string>& names);

/// "with 1.4 MiB more on gpu0, the latency would be 2.1 ms: 30% less".
std::string describe_advice(const Plan& plan, const Plan::Advice& advice);

/// The figures of two plans side by side, and the modules that are on other devices in the second. Edits to `modules`
/// count even before they are revised.
Report diff(const Plan& before, const Plan& after);

/// Trace events as JSON: one process for the predicted schedule, one for the runs if there are any, and in each a
/// thread for each device.
std::string trace_of(const Plan& plan, const std::vector<StageRun>& runs);

}  // namespace cleave
