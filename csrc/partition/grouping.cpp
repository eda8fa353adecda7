#include "partition/grouping.h"

#include <algorithm>

namespace cleave {

std::vector<Group> group_supported(const TaskGraph& graph, const IdVector<TaskId, Support>& support,
                                   const std::vector<Group>& parts) {
  // Odd levels are supported. Levels rise from part to part, so a task of an earlier part never raises one.
  IdVector<TaskId, std::uint32_t> levels(graph.tasks.size(), 0);
  std::vector<Group> groups;
  std::uint32_t base = 0;
  std::vector<std::uint32_t> sizes;
  for (const Group& part : parts) {
    if (part.supported) {
      groups.push_back(part);
      continue;
    }
    sizes.clear();
    for (const TaskId task : part.tasks) {
      std::uint32_t level = base;
      for (const TaskId earlier : graph.tasks[task].after) {
        level = std::max(level, levels[earlier]);
      }
      if (support[task] != Support::kEither && (level % 2 == 1) != (support[task] == Support::kYes)) {
        ++level;
      }
      levels[task] = level;
      sizes.resize(std::max<std::size_t>(sizes.size(), level - base + 1));
      ++sizes[level - base];
    }

    const std::size_t first = groups.size();
    groups.resize(first + sizes.size());
    for (std::size_t level = 0; level < sizes.size(); ++level) {
      groups[first + level].tasks.reserve(sizes[level]);
      groups[first + level].supported = level % 2 == 1;
    }
    for (const TaskId task : part.tasks) {
      groups[first + levels[task] - base].tasks.push_back(task);
    }
    base += static_cast<std::uint32_t>(sizes.size() + (sizes.size() % 2));
  }
  std::erase_if(groups, [](const Group& group) { return group.tasks.empty(); });
  return groups;
}

}  // namespace cleave
