#include "planner/selector.h"

#include <fmt/ranges.h>

#include "plan/modules.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {

Selector::Selector(const TaskGraph& graph) {
  for (const TaskId id : graph.tasks.ids()) {
    operators_.try_emplace(graph.tasks[id].name);
    if (graph.tasks[id].kind != TaskKind::kCompute) {
      continue;
    }
    operators_[""].push_back(id);
    for (TaskId holder = id; holder != kNone<TaskId>; holder = graph.tasks[holder].parent) {
      const std::string& name = graph.tasks[holder].name;
      operators_[name].push_back(id);
      if (uncut_name(name) != name) {
        operators_[std::string(uncut_name(name))].push_back(id);
      }
    }
    const std::string& path = graph.tasks[id].module;
    for (std::size_t end = 0; end != std::string::npos && !path.empty();) {
      end = path.find('.', end + 1);
      operators_[path.substr(0, end)].push_back(id);
    }
  }
}

const std::vector<TaskId>& Selector::operator()(const std::string& name, std::string_view key, Idle idle) const {
  const auto found = operators_.find(name);
  if (found == operators_.end() || (found->second.empty() && idle == Idle::kRefused)) {
    std::vector<std::string> names;
    for (const auto& [known, tasks] : operators_) {
      if (!known.empty() && !tasks.empty()) {
        names.push_back(known);
      }
    }
    fail("{} has '{}', which is no module or node with operators\n  the nearest are: {}", key, name,
         fmt::join(nearest(name, names), ", "));
  }
  return found->second;
}

}  // namespace cleave
