#include "analysis/selector.h"

#include <fmt/ranges.h>

#include <ranges>

#include "core/fail.h"
#include "core/text.h"

namespace cleave {

Selector::Selector(const Analysis& analysis) {
  const TaskGraph& graph = analysis.graph;
  for (const TaskId id : graph.tasks.ids()) {
    if (analysis.nodes[id] == nullptr || graph.tasks[id].kind != TaskKind::kCompute) {
      continue;
    }
    operators_[""].push_back(id);
    for (TaskId holder = id; holder != kNone<TaskId>; holder = graph.tasks[holder].parent) {
      operators_[graph.tasks[holder].name].push_back(id);
    }
    const std::string path = module_path(analysis.nodes[id]);
    for (std::size_t end = 0; end != std::string::npos && !path.empty();) {
      operators_[path.substr(0, end = path.find('.', end + 1))].push_back(id);
    }
  }
}

const std::vector<TaskId>& Selector::operator()(const std::string& name, std::string_view key) const {
  const auto found = operators_.find(name);
  if (found == operators_.end()) {
    auto names = std::views::keys(operators_) | std::views::drop(1);
    fail("{} has '{}', which is no module or node with operators\n  the nearest are: {}", key, name,
         fmt::join(nearest(name, {names.begin(), names.end()}), ", "));
  }
  return found->second;
}

}  // namespace cleave
