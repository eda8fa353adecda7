#pragma once

#include <cleave/plan.h>

#include <map>

#include "cost/time.h"
#include "plan/build.h"

/// Turns an edited plan back into the planner's placement, constraints and costs.
namespace cleave {

/// The plan, with the caller's device among its devices if an edit has put something there.
Plan with_caller_offered(Plan plan);

/// Bars each task from the devices that the plan lists as not supporting it.
void restore_support(const Plan& plan, const Devices& devices, TaskGraph& graph);

/// The measured times and the links that the plan records, for the devices that it still has.
Costs recorded_costs(const Plan& plan, const TaskGraph& graph, const Devices& devices);

/// The placement that the edits ask for. Edited stages hold as they are written. An edited entry of `modules` moves its
/// operators, and those that must stay with them. Throws if the edits contradict each other, or name what is not there.
Decision follow_edits(const Plan& plan, const TaskGraph& graph, const Devices& devices);

}  // namespace cleave
