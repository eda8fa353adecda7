#include "planner/early_sends.h"

#include <algorithm>

#include "cost/memory.h"

namespace cleave {
namespace {

/// The transfers between asynchronous devices whose source runs another operator before the reader does.
std::set<EarlySend> delayed_sends(const TaskGraph& graph, const Devices& devices, const Placement& placement) {
  IdVector<TaskId, std::size_t> position(graph.tasks.size());
  IdVector<TaskId, std::size_t> next_on_device(graph.tasks.size(), SIZE_MAX);  // As a position.
  IdVector<DeviceId, TaskId> latest(devices.size(), kNone<TaskId>);
  std::size_t count = 0;
  for (const TaskId top : placement.order) {
    for (const TaskId id : graph.subtree(top)) {
      position[id] = count++;
      if (graph.tasks[id].kind != TaskKind::kCompute) {
        continue;
      }
      if (const TaskId previous = std::exchange(latest[placement.device[id]], id); previous != kNone<TaskId>) {
        next_on_device[previous] = position[id];
      }
    }
  }
  const auto is_top_level_operator = [&](TaskId id) {
    return id != kNone<TaskId> && graph.tasks[id].kind == TaskKind::kCompute && graph.tasks[id].parent == kNone<TaskId>;
  };
  std::set<EarlySend> sends;
  for (const Transfer& transfer : exact_memory(graph, devices, placement).transfers) {
    const TaskId maker = graph.values[transfer.value].maker;
    const DeviceId to = placement.device[transfer.to];
    if (is_top_level_operator(maker) && is_top_level_operator(transfer.to) && !devices.blocks(transfer.from) &&
        !devices.blocks(to) && devices[transfer.from].rank == devices[to].rank &&
        next_on_device[maker] < position[transfer.to]) {
      sends.emplace(maker, to);
    }
  }
  return sends;
}

}  // namespace

std::set<EarlySend> choose_early_sends(const Model& model, const Devices& devices, Placement placement) {
  const auto is_asynchronous = [&](DeviceId id) { return !devices.blocks(id); };
  if (!placement.copies.empty() || std::ranges::count_if(devices.ids(), is_asynchronous) < 2) {
    return {};
  }
  placement.early = delayed_sends(model.graph, devices, placement);
  while (!placement.early.empty()) {
    const MemoryUses memory = worst_memory(model.graph, model.other_examples, devices, placement).memory;
    if (within_memory(devices, memory)) {
      break;
    }
    const auto lacks_room = [&](const EarlySend& send) {
      return memory[send.second].peak > devices.capacity(send.second);
    };
    if (std::erase_if(placement.early, lacks_room) == 0) {
      placement.early.clear();
    }
  }
  return std::move(placement.early);
}

}  // namespace cleave
