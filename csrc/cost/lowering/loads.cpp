#include <algorithm>

#include "cost/additive.h"
#include "cost/lowering.h"
#include "cost/memory.h"

namespace cleave {
namespace {

/// Whether a task can run on every device that its node may get, so that its memory is sure to be on that device.
bool never_falls_back(const Lowering& lowering, TaskId id) {
  const Task& task = lowering.graph.tasks[id];
  const DeviceSet own = task.on_caller ? DeviceSet().set(index(lowering.devices.caller())) : task.allowed;
  return lowering.node_of[id] != kNone<NodeId> && (lowering.problem.nodes[lowering.node_of[id]].allowed & ~own).none();
}

/// The bytes that a step needs on its device under any placement: its workspace, outputs and inputs.
Bytes certain_bytes(const TaskGraph& graph, const Step& step) {
  Bytes bytes = step.workspace;
  for (const ValueId made : step.makes) {
    bytes += graph.values[made].base == kNone<ValueId> ? graph.values[made].storage : 0;
  }
  std::vector<std::pair<ValueId, Bytes>> inputs;  // By tensor, so that one read under two names counts once.
  for (const Use& use : step.uses) {
    const Value& name = graph.values[use.value];
    const ValueId id = name.same_as == kNone<ValueId> ? use.value : name.same_as;
    if (use.kind == Use::Kind::kRead && name.maker != kNone<TaskId> && graph.values[id].base == kNone<ValueId>) {
      inputs.emplace_back(id, std::min(name.bytes, graph.values[id].storage));
    }
  }
  std::ranges::sort(inputs);
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    bytes += at == 0 || inputs[at].first != inputs[at - 1].first ? inputs[at].second : 0;
  }
  return bytes;
}

/// The estimate of a node's working memory is what is live while it runs, with the whole model on one device.
void add_peak_loads(Lowering& lowering, DeviceId device) {
  const TaskGraph& graph = lowering.graph;
  Labels labels(graph.tasks.size());
  for (const TaskId id : graph.tasks.ids()) {
    labels[id] = graph.tasks[id].kind == TaskKind::kGlue ? lowering.devices.caller() : device;
  }
  MemoryTracker tracker(graph, lowering.devices, graph.top_level, {});
  for (const TaskId task : graph.top_level) {
    const Bytes retained = tracker.totals(device).retained;
    tracker.reset_most_live(device);
    tracker.run(task, labels);
    if (const NodeId id = lowering.node_of[task]; id != kNone<NodeId> && lowering.has_operators(id)) {
      Problem::Node& node = lowering.problem.nodes[id];
      const MemoryTracker::Totals& totals = tracker.totals(device);
      node.load.add({totals.retained - retained, totals.most_live + totals.fragments()});
    }
  }
  for (const Step& step : graph.steps) {
    if (graph.tasks[step.task].kind == TaskKind::kCompute && never_falls_back(lowering, step.task)) {
      lowering.problem.nodes[lowering.node_of[step.task]].least.add({0, certain_bytes(graph, step)});
    }
  }
}

void add_additive_loads(Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  const std::vector<bool> counted = counted_steps(graph);
  for (std::size_t at = 0; at < graph.steps.size(); ++at) {
    for (const ValueId made : graph.steps[at].makes) {
      if (counted[at] && never_falls_back(lowering, graph.steps[at].task)) {
        Problem::Node& node = lowering.problem.nodes[lowering.node_of[graph.steps[at].task]];
        node.load.size += graph.values[made].bytes;
        node.least.size += graph.values[made].bytes;
      }
    }
  }
}

}  // namespace

void add_loads(Lowering& lowering) {
  const bool is_additive = lowering.devices.memory_model() == MemoryModel::kAdditive;
  const DeviceId first{};
  for (const Weight& weight : lowering.graph.weights) {
    if (weight.first_user != kNone<TaskId> && never_falls_back(lowering, weight.first_user)) {
      Problem::Node& node = lowering.problem.nodes[lowering.node_of[weight.first_user]];
      node.load.size += is_additive ? weight.bytes : lowering.devices.allocation(first, weight.bytes);
      node.least.size += weight.bytes;
    }
  }
  if (is_additive) {
    add_additive_loads(lowering);
  } else {
    add_peak_loads(lowering, first);
  }
}

}  // namespace cleave
