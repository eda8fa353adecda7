#include "cost/memory.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "cost/additive.h"

namespace cleave {
namespace {

struct Tracked {
  IdVector<DeviceId, MemoryTracker::Totals> totals;
  std::vector<Transfer> transfers;
};

Tracked track(const TaskGraph& graph, const Devices& devices, const Placement& placement,
              MemoryTracker::Options options) {
  MemoryTracker tracker(graph, devices, placement.order, options);
  tracker.place_weights(placement);
  std::multimap<TaskId, std::pair<ValueId, const Step*>> early_reads;  // By the value's maker.
  for (std::size_t at = 0; !placement.early.empty() && at < graph.steps.size(); ++at) {
    const Step& step = graph.steps[at];
    for (const Use& use : step.uses) {
      const TaskId maker = graph.values[use.value].maker;
      if (use.kind == Use::Kind::kRead && (options.untaken || !step.untaken) &&
          graph.tasks[step.task].kind == TaskKind::kCompute &&
          placement.early.contains({maker, placement.device[step.task]})) {
        early_reads.emplace(maker, std::pair(use.value, &step));
      }
    }
  }
  for (const TaskId task : placement.order) {
    tracker.run(task, placement.device);
    for (auto [read, end] = early_reads.equal_range(task); read != end; ++read) {
      const auto [value, reader] = read->second;
      tracker.send_early(value, *reader, placement.device[reader->task]);
    }
  }
  return {tracker.mark().totals, tracker.transfers()};
}

ExactMemory memory_without_copies(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  if (devices.memory_model() == MemoryModel::kPeak &&
      std::ranges::any_of(devices.offered(), [&](DeviceId id) { return devices.has_segments(id); })) {
    ExactMemory result = memory_without_copies(graph, devices.without_segments(), placement);
    const Tracked whole = track(graph, devices, placement, {});
    for (const DeviceId id : devices.ids()) {
      MemoryUse& use = result.memory[id];
      use.segments = whole.totals[id].peak() - use.peak;
      use.peak += use.segments;
      use.waiting = whole.totals[id].waiting;
      use.waiting += devices.has_segments(id) ? cuda::fragments(use.waiting) : 0;
    }
    return result;
  }
  const Tracked taken = track(graph, devices, placement, {.workspace = true, .untaken = false});
  if (devices.memory_model() == MemoryModel::kAdditive) {
    return {additive_memory(graph, devices, placement), taken.transfers};
  }
  const Tracked all = track(graph, devices, placement, {});
  const Tracked bare = track(graph, devices, placement, {.workspace = false, .untaken = false});
  ExactMemory result{{}, taken.transfers};
  for (const DeviceId id : devices.ids()) {
    result.memory.add({.weights = all.totals[id].weights,
                       .workspace = taken.totals[id].peak() - bare.totals[id].peak(),
                       .branches = all.totals[id].peak() - taken.totals[id].peak(),
                       .peak = all.totals[id].peak(),
                       .waiting = all.totals[id].waiting});
  }
  return result;
}

/// Sets `use` to the larger of the two totals of weights, plus the larger of the two amounts needed beside weights.
void keep_fuller(MemoryUse& use, const MemoryUse& other) {
  const Bytes weights = std::max(use.weights, other.weights);
  if (other.peak - other.weights > use.peak - use.weights) {
    use = other;
  }
  use.peak += weights - use.weights;
  use.weights = weights;
}

}  // namespace

ExactMemory exact_memory(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  ExactMemory result = memory_without_copies(graph, devices, placement);
  DeviceSet with_copies;
  for (const Labels& copy : placement.copies) {
    const MemoryUses memory = memory_without_copies(graph, devices, relabelled(graph, placement, copy)).memory;
    for (const DeviceId id : devices.ids()) {
      keep_fuller(result.memory[id], memory[id]);
    }
    for (const TaskId id : copy.ids()) {
      with_copies[index(copy[id])] = with_copies[index(copy[id])] || copy[id] != placement.device[id];
    }
  }
  for (const DeviceId device : devices.ids()) {  // A device holds the weights of all its stages at once.
    if (with_copies[index(device)]) {
      Labels all = placement.device;
      for (const TaskId id : all.ids()) {
        const auto is_there = [&](const Labels& copy) { return copy[id] == device; };
        if (std::ranges::any_of(placement.copies, is_there)) {
          all[id] = device;
        }
      }
      keep_fuller(result.memory[device],
                  memory_without_copies(graph, devices, relabelled(graph, placement, all)).memory[device]);
    }
  }
  return result;
}

ExactMemory worst_memory(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                         const Placement& placement) {
  ExactMemory worst = exact_memory(graph, devices, placement);
  for (const TaskGraph& other : others) {
    const MemoryUses memory = exact_memory(other, devices, placement).memory;
    for (const DeviceId id : devices.ids()) {
      const Bytes waiting = std::max(worst.memory[id].waiting, memory[id].waiting);
      if (memory[id].peak > worst.memory[id].peak) {
        worst.memory[id] = memory[id];
      }
      worst.memory[id].waiting = waiting;
    }
  }
  return worst;
}

IdVector<DeviceId, Bytes> peaks(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  IdVector<DeviceId, Bytes> result;
  if (devices.memory_model() == MemoryModel::kAdditive) {
    for (const MemoryUse& use : additive_memory(graph, devices, placement)) {
      result.add(use.peak);
    }
    return result;
  }
  for (const MemoryTracker::Totals& totals : track(graph, devices, placement, {}).totals) {
    result.add(totals.peak());
  }
  return result;
}

IdVector<TaskId, TaskMemory> memory_alone(const TaskGraph& graph) {
  IdVector<TaskId, TaskMemory> needs(graph.tasks.size());
  const auto holds = [&](TaskId root, TaskId task) { return root <= task && task < graph.tasks[root].end; };
  for (const Step& step : graph.steps) {
    for (TaskId task = step.task; task != kNone<TaskId>; task = graph.tasks[task].parent) {
      TaskMemory here{.workspace = step.workspace};
      for (const Use& use : step.uses | std::views::filter([](const Use& u) { return u.kind == Use::Kind::kRead; })) {
        const WeightId weight = graph.values[use.value].weight;
        if (weight == kNone<WeightId>) {
          here.inputs += graph.values[use.value].bytes;
        } else if (!holds(task, graph.weights[weight].first_user)) {
          here.weights += graph.values[use.value].bytes;
        }
      }
      for (const ValueId value : step.makes) {
        here.outputs += std::max(graph.values[value].storage, graph.values[value].other_storage);
      }
      if (here.total() > needs[task].total()) {
        needs[task] = here;
      }
    }
  }
  for (const Weight& weight : graph.weights) {
    for (TaskId task = weight.first_user; task != kNone<TaskId>; task = graph.tasks[task].parent) {
      needs[task].weights += weight.bytes;
    }
  }
  return needs;
}

}  // namespace cleave
