#include <algorithm>
#include <set>

#include "cost/additive.h"
#include "plan/parts.h"

namespace cleave {
namespace {

/// For each task, the index of its stage, or the number of stages if it is in none.
using StageNumbers = IdVector<TaskId, std::size_t>;

/// For each stage, its weights and the tensors that it makes.
std::vector<Bytes> sizes_of(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                            const StageNumbers& stage_of, std::size_t count) {
  IdVector<WeightId, std::size_t> weight_stage;  // A weight counts for its first user's stage, if its home is there.
  for (const WeightId id : graph.weights.ids()) {
    const TaskId user = graph.weights[id].first_user;
    weight_stage.add(user != kNone<TaskId> && placement.home[id] == placement.device[user] ? stage_of[user] : count);
  }
  std::vector<Bytes> sizes(count + 1);
  if (devices.memory_model() == MemoryModel::kAdditive) {
    std::ranges::transform(additive_sizes(graph, stage_of, weight_stage, count), sizes.begin(), &MemoryUse::peak);
    return sizes;
  }
  IdVector<TaskId, Bytes> most(graph.tasks.size());
  for (const Step& step : graph.steps) {
    Bytes made = 0;
    for (const ValueId value : step.makes) {
      made += step.untaken ? 0 : graph.values[value].storage;
    }
    sizes[stage_of[step.task]] += std::max<Bytes>(made - most[step.task], 0);
    most[step.task] = std::max(most[step.task], made);
  }
  for (const WeightId id : graph.weights.ids()) {
    sizes[weight_stage[id]] += graph.weights[id].bytes;
  }
  return sizes;
}

std::vector<int> logical_devices(const TaskGraph& graph, const Placement& placement, const Stage& stage) {
  TaskId sample = kNone<TaskId>;
  for (const TaskId task : stage.tasks) {
    for (const TaskId id : graph.subtree(task)) {
      if (graph.tasks[id].kind == TaskKind::kCompute && !graph.tasks[id].on_caller) {
        sample = id;
      }
    }
  }
  std::vector<int> ids{static_cast<int>(stage.device)};
  for (const Labels& copy : placement.copies) {
    if (sample != kNone<TaskId> && std::ranges::count(ids, static_cast<int>(copy[sample])) == 0) {
      ids.push_back(static_cast<int>(copy[sample]));
    }
  }
  return ids;
}

void connect(const TaskGraph& graph, const StageNumbers& stage_of, std::vector<Plan::Stage>& stages) {
  std::set<std::pair<TaskId, std::size_t>> crossings;  // A maker, and a stage that reads what it made.
  for (const Step& step : graph.steps) {
    for (const Use& use : step.uses) {
      const TaskId maker = graph.values[use.value].maker;
      if (use.kind == Use::Kind::kRead && maker != kNone<TaskId> && stage_of[maker] != stage_of[step.task]) {
        crossings.emplace(maker, stage_of[step.task]);
      }
    }
  }
  std::set<std::pair<std::size_t, std::size_t>> edges;
  TaskId previous = kNone<TaskId>;
  for (const auto& [maker, reader] : crossings) {
    const std::size_t source = stage_of[maker];
    if (source < stages.size() && std::exchange(previous, maker) != maker) {
      stages[source].outputs.push_back(graph.tasks[maker].name);
    }
    if (reader < stages.size()) {
      stages[reader].inputs.push_back(graph.tasks[maker].name);
    }
    if (source < stages.size() && reader < stages.size() && edges.emplace(source, reader).second) {
      stages[reader].after.push_back(stages[source].name);
    }
  }
}

}  // namespace

std::vector<std::string> names_of(const TaskGraph& graph, const std::vector<TaskId>& tasks) {
  std::vector<std::string> names;
  names.reserve(tasks.size());
  for (const TaskId task : tasks) {
    names.push_back(graph.tasks[task].name);
  }
  return names;
}

std::vector<Plan::Stage> describe_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                                         const std::vector<Stage>& stages) {
  StageNumbers stage_of(graph.tasks.size(), stages.size());
  for (std::size_t number = 0; number < stages.size(); ++number) {
    for (const TaskId task : stages[number].tasks) {
      for (const TaskId id : graph.subtree(task)) {
        stage_of[id] = number;
      }
    }
  }
  const std::vector<Bytes> sizes = sizes_of(graph, devices, placement, stage_of, stages.size());
  std::vector<Plan::Stage> result;
  result.reserve(stages.size());
  for (const Stage& stage : stages) {
    result.push_back({stage.name, devices[stage.device].name, logical_devices(graph, placement, stage),
                      sizes[result.size()], names_of(graph, stage.tasks)});
  }
  connect(graph, stage_of, result);
  return result;
}

}  // namespace cleave
