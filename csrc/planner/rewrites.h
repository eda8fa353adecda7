#pragma once

#include <vector>

#include "planner/planner.h"

/// A rewrite changes a model's operators before it is placed. Users' pins, profiles and lists of operators still speak
/// of the original, so a request is resolved against that, and then carried over.
namespace cleave {

/// For each task of a rewritten graph, the tasks of the original that it does all or part of the work of. A fused group
/// has several origins; the pieces of a sharded operator would share one; a task that only unpacks results has none.
using Origins = IdVector<TaskId, std::vector<TaskId>>;

struct Rewritten {
  Model model;
  Origins origins;
};

/// Numbers the tasks so that those of which the request says the same have equal numbers. A rewrite may merge only such
/// tasks.
IdVector<TaskId, std::size_t> constraint_classes(const PlanRequest& request);

/// The request for a rewritten model. Each new task has its origins' constraints, and their measured time scaled as the
/// roofline model says.
PlanRequest carry_over(const PlanRequest& original, Rewritten rewritten);

}  // namespace cleave
