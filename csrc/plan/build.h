#pragma once

#include <cleave/plan.h>

#include <functional>
#include <map>

#include "cost/time.h"
#include "graph/model.h"
#include "graph/options.h"

namespace cleave {

/// Groups the nodes by the reason for their placement. `why` is called for every task that has an operator's name.
std::vector<Plan::Reason> group_reasons(const TaskGraph& graph, const std::function<std::string(TaskId)>& why);

/// What a strategy, or a person's edits, decided.
struct Decision {
  Placement placement;
  std::vector<Stage> stages;
  Seconds value = 0;  ///< The objective's value for this placement.
  Seconds lower_bound = 0;
  std::map<TaskId, std::string> why_not_earlier{};  ///< For some operators: why they are not on an earlier device.
  std::vector<Plan::Reason> reasons{};              ///< If empty, they follow from the placement.
};

/// Fills every field of a plan but its advice.
Plan build_plan(const Model& model, const Devices& devices, const PlanOptions& options, const Costs& costs,
                const Decision& decision, const ExactMemory& used);

}  // namespace cleave
