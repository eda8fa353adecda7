#include <algorithm>

#include "cost/additive.h"
#include "cost/lowering.h"
#include "cost/memory.h"

namespace cleave {
namespace {

/// The least that holds an activation on a device that reads it: its storage, or a copy of it or of a view in between.
Bytes smallest_form(const TaskGraph& graph, ValueId id) {
  Bytes bytes = graph.values[graph.owner_of(id)].storage;
  for (; id != kNone<ValueId>; id = std::min(graph.values[id].base, graph.values[id].same_as)) {
    bytes = std::min(bytes, graph.values[id].bytes);
  }
  return bytes;
}

/// The bytes that a step needs on its device under any placement: its workspace, outputs and inputs.
Bytes certain_bytes(const TaskGraph& graph, const Step& step) {
  Bytes bytes = step.workspace;
  for (const ValueId made : step.makes) {
    bytes += graph.values[made].base == kNone<ValueId> ? graph.values[made].storage : 0;
  }
  std::vector<std::pair<ValueId, Bytes>> inputs;  // By storage, so that two views of one count once.
  for (const Use& use : step.uses) {
    if (const ValueId owner = graph.owner_of(use.value);
        use.kind == Use::Kind::kRead && graph.values[owner].maker != kNone<TaskId>) {
      inputs.emplace_back(owner, smallest_form(graph, use.value));
    }
  }
  std::ranges::sort(inputs, std::greater{});
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    bytes += at == 0 || inputs[at].first != inputs[at - 1].first ? inputs[at].second : 0;
  }
  return bytes;
}

/// Marks the results that wait while further layers run, as a decoder's keys and values do. They stay with their makers
/// like weights, and take no room on the later layers' devices.
IdVector<ValueId, bool> waiting_results(const Lowering& lowering, const TaskGraph& graph) {
  IdVector<ValueId, bool> waits(graph.values.size(), false);
  NodeId last_layer{};
  for (const TaskId task : graph.top_level) {
    for (const NodeId node : lowering.nodes_in(task)) {
      last_layer = lowering.problem.nodes[node].least.size > 0 ? node : last_layer;
    }
    if (graph.tasks[task].kind != TaskKind::kGlue || graph.tasks[task].first_step == graph.tasks[task].last_step ||
        !graph.tasks[task].op.empty()) {
      continue;
    }
    for (const Use& use : graph.steps[graph.tasks[task].first_step].uses) {  // Those of a method's exit.
      const ValueId owner = graph.owner_of(use.value);
      waits[owner] = lowering.operator_node(graph.values[owner].maker) < last_layer;
    }
  }
  return waits;
}

/// The estimate of a node's working memory is what is live while it runs, with the whole model on one device.
/// `most_lasting` is raised to what each node leaves behind, as state or as a result that waits.
void add_peak_loads(Lowering& lowering, const TaskGraph& graph, DeviceId device,
                    IdVector<NodeId, Bytes>& most_lasting) {
  IdVector<NodeId, Bytes> lasting(most_lasting.size());
  Labels labels(graph.tasks.size());
  for (const TaskId id : graph.tasks.ids()) {
    labels[id] = graph.tasks[id].kind == TaskKind::kGlue ? lowering.devices.caller() : device;
  }
  const IdVector<ValueId, bool> waits = waiting_results(lowering, graph);
  MemoryTracker tracker(graph, lowering.devices, graph.top_level, {});
  const MemoryTracker::Totals& totals = tracker.totals(device);
  Bytes waiting = 0;
  for (const TaskId task : graph.top_level) {
    for (std::size_t at = graph.tasks[task].first_step; at < graph.tasks[task].last_step; ++at) {
      const Step& step = graph.steps[at];
      const Bytes before = totals.retained + waiting;
      tracker.reset_most_live(device);
      tracker.run_one(at, labels);
      const NodeId id = lowering.operator_node(step.task);
      if (id == kNone<NodeId>) {
        waiting = std::min(waiting, totals.live);
        continue;
      }
      for (const ValueId made : step.makes) {
        waiting += waits[made] ? lowering.devices.allocation(device, graph.values[made].storage) : 0;
      }
      Problem::Node& node = lowering.problem.nodes[id];
      lasting[id] += totals.retained + waiting - before;
      most_lasting[id] = std::max(most_lasting[id], lasting[id]);
      node.load.add({0, totals.most_live - waiting + totals.fragments()});
      node.least.add({0, certain_bytes(graph, step)});
    }
  }
}

void add_additive_loads(Lowering& lowering) {
  const TaskGraph& graph = lowering.graph;
  const std::vector<bool> counted = counted_steps(graph);
  for (std::size_t at = 0; at < graph.steps.size(); ++at) {
    for (const ValueId made : graph.steps[at].makes) {
      if (counted[at]) {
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
  for (const WeightId weight_id : lowering.graph.weights.ids()) {
    const Weight& weight = lowering.graph.weights[weight_id];
    if (const NodeId id = lowering.operator_node(weight.first_user);
        id != kNone<NodeId> && !lowering.offloaded.contains(weight_id)) {
      Problem::Node& node = lowering.problem.nodes[id];
      node.load.size += is_additive ? weight.bytes : lowering.devices.allocation(first, weight.bytes);
      node.least.size += weight.bytes;
    }
  }
  if (is_additive) {
    add_additive_loads(lowering);
    return;
  }
  IdVector<NodeId, Bytes> lasting(lowering.problem.nodes.size());
  add_peak_loads(lowering, lowering.graph, first, lasting);
  for (const TaskGraph& other : lowering.others) {
    add_peak_loads(lowering, other, first, lasting);
  }
  for (const NodeId node : lasting.ids()) {
    lowering.problem.nodes[node].load.size += lasting[node];
  }
}

}  // namespace cleave
