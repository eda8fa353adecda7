#include <algorithm>

#include "graph/placement.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

using Positions = IdVector<TaskId, std::size_t>;

/// Each task's place within its block.
Positions positions_of(const TaskGraph& graph, const Placement& placement) {
  std::vector<TaskId> sorted = placement.order;
  std::ranges::sort(sorted);
  if (sorted != graph.top_level) {
    fail("the order of the placement does not hold each top-level node once");
  }
  Positions positions(graph.tasks.size());
  const auto number = [&](const std::vector<TaskId>& block) {
    for (std::size_t i = 0; i < block.size(); ++i) {
      positions[block[i]] = i;
    }
  };
  number(placement.order);
  for (const Task& task : graph.tasks) {
    for (const std::vector<TaskId>& block : task.blocks) {
      number(block);
    }
  }
  return positions;
}

void verify_cover(const TaskGraph& graph, const Placement& placement, const std::vector<Stage>& stages) {
  IdVector<TaskId, const Stage*> stage_of(graph.tasks.size(), nullptr);
  for (const Stage& stage : stages) {
    if (stage.tasks.empty()) {
      fail("{} has no nodes\n  remove it", stage.name);
    }
    for (const TaskId root : stage.tasks) {
      for (const TaskId id : graph.subtree(root)) {
        const Task& task = graph.tasks[id];
        if (stage_of[id] != nullptr) {
          fail("{} is in both {} and {}\n  list it once", task.name, stage_of[id]->name, stage.name);
        }
        if (task.kind == TaskKind::kGlue) {
          fail("{} is in {}, but it must stay in the method, between stages", task.name, stage.name);
        }
        if (task.kind == TaskKind::kCompute && placement.device[id] != stage.device) {
          fail("{} is in {}, but is placed on another device", task.name, stage.name);
        }
        stage_of[id] = &stage;
      }
    }
  }
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].kind == TaskKind::kCompute && stage_of[id] == nullptr) {
      fail("{} is in no stage\n  add it to one", graph.tasks[id].name);
    }
  }
}

bool in_one_block(const TaskGraph& graph, TaskId a, TaskId b) {
  const TaskId parent = graph.tasks[a].parent;
  if (parent != graph.tasks[b].parent || parent == kNone<TaskId>) {
    return parent == graph.tasks[b].parent;
  }
  return std::ranges::any_of(graph.tasks[parent].blocks, [&](const std::vector<TaskId>& block) {
    return std::ranges::binary_search(block, a) && std::ranges::binary_search(block, b);
  });
}

void verify_order(const TaskGraph& graph, const Placement& placement, const std::vector<Stage>& stages) {
  const Positions positions = positions_of(graph, placement);
  for (const TaskId id : graph.tasks.ids()) {
    for (const TaskId earlier : graph.tasks[id].after) {
      if (positions[earlier] > positions[id]) {
        fail("{} would run before {}, which it depends on\n  put it later, in the same stage or a later one",
             graph.tasks[id].name, graph.tasks[earlier].name);
      }
    }
  }
  for (const Stage& stage : stages) {
    for (std::size_t i = 1; i < stage.tasks.size(); ++i) {
      const TaskId a = stage.tasks[i - 1];
      const TaskId b = stage.tasks[i];
      if (!in_one_block(graph, a, b) || positions[b] != positions[a] + 1) {
        fail("{} goes from {} to {}, but other nodes run between them\n  list those too, or cut the stage there",
             stage.name, graph.tasks[a].name, graph.tasks[b].name);
      }
    }
  }
}

void verify_constraints(const TaskGraph& graph, const Devices& devices, const Labels& labels) {
  for (const TaskId id : graph.tasks.ids()) {
    const Task& task = graph.tasks[id];
    if (task.kind == TaskKind::kCompute && task.on_caller && labels[id] != devices.caller()) {
      fail("{} is on {}, but must run where the inputs are, on {}\n  {}", task.name, devices[labels[id]].name,
           devices[devices.caller()].name, task.restriction);
    }
    if (task.kind == TaskKind::kCompute && !task.allows(labels[id], devices.caller())) {
      fail("{} is on {}, but it {}\n  put it on another device", task.name, devices[labels[id]].name, task.restriction);
    }
  }
  for (const KeepTogether& group : graph.keep_together) {
    const TaskId first = group.tasks.front();
    for (const TaskId id : group.tasks) {
      if (labels[id] != labels[first]) {
        fail("{} is on {} and {} is on {}, but they must share a device\n  {}", graph.tasks[first].name,
             devices[labels[first]].name, graph.tasks[id].name, devices[labels[id]].name, group.reason);
      }
    }
  }
}

void verify_homes(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  for (const WeightId id : graph.weights.ids()) {
    const Weight& weight = graph.weights[id];
    if (weight.first_user == kNone<TaskId>) {
      continue;
    }
    if (index(id) >= placement.home.size() || index(placement.home[id]) >= devices.size()) {
      fail("the weight {} has no home\n  put it on one of the devices", weight.name);
    }
    if (const DeviceId needed = placement.device[weight.first_user];
        weight.needs_original && placement.home[id] != needed) {
      fail("{} is on {}, but {} works in place on it, on {}\n  put the weight there too", weight.name,
           devices[placement.home[id]].name, graph.tasks[weight.first_user].name, devices[needed].name);
    }
    if (placement.offloaded.contains(id) && !weight.can_be_offloaded()) {
      fail("{} must stay with {}, as {}\n  take it out of homes", weight.name, graph.tasks[weight.first_user].name,
           weight.offload == Offload::kNever ? "the method takes gradients" : "a call may write to it");
    }
  }
}

}  // namespace

void verify(const TaskGraph& graph, const Devices& devices, const Placement& placement,
            const std::vector<Stage>& stages, const MemoryUses& memory) {
  verify_cover(graph, placement, stages);
  verify_order(graph, placement, stages);
  verify_constraints(graph, devices, placement.device);
  verify_homes(graph, devices, placement);
  for (const DeviceId id : memory.ids()) {
    if (memory[id].peak > devices.capacity(id)) {
      fail_to_place(
          "{} would need {}, and has {}\n  {} of that are weights\n  move something off it, or give it {} more",
          devices[id].name, format_bytes(memory[id].peak), format_bytes(devices.capacity(id)),
          format_bytes(memory[id].weights),
          format_bytes(devices.memory_for(id, memory[id].peak) - devices[id].memory.value_or(0)));
    }
  }
}

}  // namespace cleave
