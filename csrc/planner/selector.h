#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "graph/task_graph.h"

namespace cleave {

/// Whether naming a node without operators is an error. Keys that may list all of a plan's nodes ignore such ones.
enum class Idle : std::uint8_t { kRefused, kIgnored };

/// Finds the operators that a config means by a module path or the name of a node.
class Selector {
 public:
  explicit Selector(const TaskGraph& graph);

  /// The operators of a module and its submodules, or of a node and its blocks. The empty path is the whole model.
  /// Throws, with the nearest names, if there are none. `key` is the config key to name in that error.
  const std::vector<TaskId>& operator()(const std::string& name, std::string_view key,
                                        Idle idle = Idle::kRefused) const;

 private:
  std::map<std::string, std::vector<TaskId>> operators_;
};

/// Pairs each entry of a map with its operators, widest first, so that applying them in order lets the narrowest win.
template <class T>
auto select_widest_first(const TaskGraph& graph, const std::map<std::string, T>& entries, std::string_view key,
                         Idle idle) {
  std::vector<std::pair<const std::pair<const std::string, T>*, std::vector<TaskId>>> result;
  if (!entries.empty()) {
    const Selector select(graph);
    for (const auto& entry : entries) {
      result.emplace_back(&entry, select(entry.first, key, idle));
    }
    std::ranges::stable_sort(result, std::greater{}, [](const auto& each) { return each.second.size(); });
  }
  return result;
}

}  // namespace cleave
