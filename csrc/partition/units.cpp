#include "partition/units.h"

#include <algorithm>

#include "support/disjoint_sets.h"

namespace cleave {
namespace {

void join_tied_weights(const TaskGraph& graph, const Devices& devices, const IdVector<TaskId, TaskMemory>& needs,
                       DisjointSets& sets) {
  for (const Step& step : graph.steps) {
    for (const Use& use : step.uses) {
      const WeightId weight = use.kind == Use::Kind::kRead ? graph.values[use.value].weight : kNone<WeightId>;
      const TaskId owner = weight == kNone<WeightId> ? kNone<TaskId> : graph.weights[weight].first_user;
      if (owner != kNone<TaskId> && is_free(graph.tasks[owner], devices) && is_free(graph.tasks[step.task], devices) &&
          graph.tasks[owner].allowed == graph.tasks[step.task].allowed &&
          graph.values[use.value].bytes > needs[graph.top_of(step.task)].activations()) {
        sets.join(index(graph.top_of(owner)), index(graph.top_of(step.task)));
      }
    }
  }
}

}  // namespace

bool is_free(const Task& task, const Devices& devices) {
  for (const DeviceId id : devices.offered()) {
    if (task.kind == TaskKind::kCompute && !task.on_caller && task.allowed[index(id)] && id != devices.overflow()) {
      return true;
    }
  }
  return false;
}

Units find_units(const TaskGraph& graph, const Devices& devices, const IdVector<TaskId, TaskMemory>& needs,
                 bool join_tied) {
  DisjointSets sets(graph.tasks.size());
  for (const KeepTogether& group : graph.keep_together) {
    for (const TaskId task : group.tasks) {
      if (is_free(graph.tasks[task], devices)) {
        sets.join(index(graph.top_of(group.tasks.front())), index(graph.top_of(task)));
      }
    }
  }
  if (join_tied) {
    join_tied_weights(graph, devices, needs, sets);
  }

  IdVector<TaskId, Bytes> weights(graph.tasks.size());
  for (const Weight& weight : graph.weights) {
    if (weight.first_user != kNone<TaskId> && is_free(graph.tasks[weight.first_user], devices)) {
      weights[graph.top_of(weight.first_user)] += weight.bytes;
    }
  }

  Units units;
  units.all.reserve(graph.top_level.size());
  units.of = IdVector<TaskId, std::size_t>(graph.tasks.size(), kNoUnit);
  for (const TaskId task : graph.top_level) {
    bool movable = false;
    for (const TaskId id : graph.subtree(task)) {
      movable = movable || is_free(graph.tasks[id], devices);
    }
    if (movable) {
      const auto leader = static_cast<TaskId>(sets.find(index(task)));
      units.of[task] = leader == task ? units.all.size() : units.of[leader];
      Unit& unit = leader == task ? units.all.emplace_back() : units.all[units.of[task]];
      unit.tasks.push_back(task);
      if (const DeviceSet both = unit.allowed & graph.tasks[task].allowed; both.any()) {
        unit.allowed = both;
      }
      unit.weights += weights[task];
      unit.activations = std::max(unit.activations, needs[task].activations());
    }
  }
  return units;
}

}  // namespace cleave
