#include "partition/move_units.h"

#include <algorithm>
#include <map>

namespace cleave {

MoveUnits modules_and_regions(const Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  std::map<std::string_view, std::vector<NodeId>> modules;
  std::map<TaskId, std::vector<NodeId>> regions;
  for (const NodeId node : lowering.problem.nodes.ids()) {
    const Task& task = graph.tasks[lowering.task_of[node]];
    for (std::string_view path = task.module; !path.empty();) {
      modules[path].push_back(node);
      const std::size_t dot = path.rfind('.');
      path = path.substr(0, dot == std::string_view::npos ? 0 : dot);
    }
    if (task.parent != kNone<TaskId>) {
      regions[graph.top_of(task.parent)].push_back(node);
    }
  }
  MoveUnits units;
  for (auto& [path, nodes] : modules) {
    units.push_back(std::move(nodes));
  }
  for (auto& [region, nodes] : regions) {
    units.push_back(std::move(nodes));
  }
  std::ranges::sort(units);
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

}  // namespace cleave
