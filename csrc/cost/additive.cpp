#include "cost/additive.h"

#include <algorithm>
#include <set>

namespace cleave {

bool is_held_once(const TaskGraph& graph, ValueId value) {
  const TaskId maker = graph.values[value].maker;
  return maker == kNone<TaskId> || graph.tasks[maker].kind != TaskKind::kCompute;
}

std::vector<bool> counted_steps(const TaskGraph& graph) {
  std::vector<bool> counted;
  IdVector<TaskId, bool> seen(graph.tasks.size(), false);
  for (const Step& step : graph.steps) {
    // Inside a region, a step that makes nothing may only record a transfer to its task, so it is skipped.
    counted.push_back(graph.tasks[step.task].kind == TaskKind::kCompute && !seen[step.task] &&
                      (!step.makes.empty() || graph.tasks[step.task].parent == kNone<TaskId>));
    seen[step.task] = seen[step.task] || counted.back();
  }
  return counted;
}

std::vector<MemoryUse> additive_sizes(const TaskGraph& graph, const IdVector<TaskId, std::size_t>& set_of,
                                      const IdVector<WeightId, std::size_t>& weight_set, std::size_t count) {
  std::vector<MemoryUse> sizes(count + 1);
  const auto set = [&](TaskId task) { return task == kNone<TaskId> ? count : std::min(set_of[task], count); };
  for (const WeightId id : graph.weights.ids()) {
    MemoryUse& size = sizes[std::min(weight_set[id], count)];
    size.weights += graph.weights[id].bytes;
    size.peak += graph.weights[id].bytes;
  }
  const std::vector<bool> counted = counted_steps(graph);
  std::set<std::pair<std::size_t, ValueId>> held;
  for (std::size_t at = 0; at < graph.steps.size(); ++at) {
    const Step& step = graph.steps[at];
    const std::size_t own = counted[at] ? set(step.task) : count;
    for (const ValueId made : step.makes) {
      sizes[own].peak += graph.values[made].bytes;
    }
    for (auto use = step.uses.begin(); use != step.uses.end() && own < count; ++use) {
      const Value& value = graph.values[use->value];
      const bool once = is_held_once(graph, use->value);
      const bool is_own =
          value.weight != kNone<WeightId> ? weight_set[value.weight] == own : !once && set(value.maker) == own;
      const auto is_same = [&](const Use& other) { return other.value == use->value && other.kind == use->kind; };
      if (use->kind == Use::Kind::kRead && !is_own &&
          (once ? held.emplace(own, use->value).second : std::none_of(step.uses.begin(), use, is_same))) {
        sizes[own].peak += value.bytes;
      }
    }
  }
  sizes.pop_back();
  return sizes;
}

MemoryUses additive_memory(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  IdVector<TaskId, std::size_t> set_of;
  for (const DeviceId label : placement.device) {
    set_of.add(index(label));
  }
  IdVector<WeightId, std::size_t> weight_set;
  for (const DeviceId home : placement.home) {
    weight_set.add(index(home));
  }
  MemoryUses memory;
  for (const MemoryUse& use : additive_sizes(graph, set_of, weight_set, devices.size())) {
    memory.add(use);
  }
  return memory;
}

}  // namespace cleave
