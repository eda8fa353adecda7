#pragma once

#include <vector>

#include "planner/planner.h"

/// A rewrite, such as fusion, changes a model's operators before placement. Pins, profiles and lists of operators name
/// the original nodes, so a request is resolved against the original model, and then carried over.
namespace cleave {

/// For each task of a rewritten graph, the tasks of the original that it does all or part of the work of. A fused group
/// has several origins; the pieces of a sharded operator would share one; a task that only unpacks results has none.
using Origins = IdVector<TaskId, std::vector<TaskId>>;

struct Rewritten {
  Model model;
  Origins origins;
};

/// Gives equal numbers to tasks with the same constraints. A rewrite may merge only tasks with equal numbers.
IdVector<TaskId, std::size_t> constraint_classes(const PlanRequest& request);

/// The request for a rewritten model. Each new task has its origins' constraints, and their measured time scaled as the
/// roofline model says.
PlanRequest carry_over(const PlanRequest& original, Rewritten rewritten);

/// The request for a model whose operators were cut into pieces. A piece has other tensors than its origin, and comes
/// with other operators, so its constraints are resolved anew. Throws if they conflict.
PlanRequest resolve_pieces(const PlanRequest& original, Rewritten rewritten);

}  // namespace cleave
