#include "graph/placement.h"

#include <fmt/format.h>

#include <set>
#include <utility>

namespace cleave {
namespace {

void cut_block(const TaskGraph& graph, const Placement& placement, const std::vector<TaskId>& block,
               std::vector<Stage>& stages) {
  Stage open{.name = {}, .device = kNone<DeviceId>, .tasks = {}};
  std::uint32_t partition = 0;
  const auto close = [&] {
    if (open.device != kNone<DeviceId>) {
      stages.push_back({{}, open.device, std::move(open.tasks)});
    }
    open.device = kNone<DeviceId>;
    open.tasks.clear();
  };
  for (const TaskId task : block) {
    const std::optional<DeviceId> device = sole_device(graph, placement.device, task);
    if (!device) {
      close();
      for (const std::vector<TaskId>& inner : graph.tasks[task].blocks) {
        cut_block(graph, placement, inner, stages);
      }
      continue;
    }
    if (*device != kNone<DeviceId>) {
      const std::uint32_t own = placement.partition.size() == 0 ? 0 : placement.partition[task];
      if (open.device != kNone<DeviceId> && (open.device != *device || own != partition)) {
        close();
      }
      partition = own;
      open.device = *device;
    }
    open.tasks.push_back(task);
  }
  close();
}

}  // namespace

Homes homes_with_first_users(const TaskGraph& graph, const Labels& labels) {
  Homes homes;
  for (const Weight& weight : graph.weights) {
    homes.add(weight.first_user == kNone<TaskId> ? kNone<DeviceId> : labels[weight.first_user]);
  }
  return homes;
}

IdVector<WeightId, std::string> weight_names(const TaskGraph& graph) {
  std::map<std::string_view, int> counts;
  for (const Weight& weight : graph.weights) {
    counts[weight.name] += weight.needs_original ? 0 : 1;
  }
  IdVector<WeightId, std::string> names;
  std::map<std::string_view, int> numbers;
  for (const Weight& weight : graph.weights) {
    const bool is_shared = !weight.needs_original && counts[weight.name] > 1;
    names.add(is_shared ? fmt::format("{}[{}]", weight.name, numbers[weight.name]++) : weight.name);
  }
  return names;
}

Placement make_placement(const TaskGraph& graph, Labels labels, std::vector<TaskId> order) {
  Homes homes = homes_with_first_users(graph, labels);
  return {std::move(labels), std::move(order), std::move(homes)};
}

Placement relabelled(const TaskGraph& graph, const Placement& placement, Labels labels) {
  Placement copy = make_placement(graph, std::move(labels), placement.order);
  const Homes before = homes_with_first_users(graph, placement.device);
  for (const WeightId id : graph.weights.ids()) {
    if (placement.home[id] != before[id]) {
      copy.home[id] = placement.home[id];
    }
  }
  return copy;
}

std::optional<DeviceId> sole_device(const TaskGraph& graph, const Labels& labels, TaskId root) {
  DeviceId found = kNone<DeviceId>;
  for (const TaskId id : graph.subtree(root)) {
    const TaskKind kind = graph.tasks[id].kind;
    if (kind == TaskKind::kGlue || (kind == TaskKind::kCompute && found != kNone<DeviceId> && found != labels[id])) {
      return std::nullopt;
    }
    if (kind == TaskKind::kCompute) {
      found = labels[id];
    }
  }
  return found;
}

bool within_memory(const Devices& devices, const MemoryUses& memory) {
  for (const DeviceId id : memory.ids()) {
    if (memory[id].peak > devices.capacity(id)) {
      return false;
    }
  }
  return true;
}

void assign(const TaskGraph& graph, const Devices& devices, TaskId task, DeviceId device, Labels& labels) {
  for (const TaskId id : graph.subtree(task)) {
    labels[id] = device;
    for (std::size_t other = 0; !graph.tasks[id].allows(labels[id], devices.caller()); ++other) {
      labels[id] = static_cast<DeviceId>(other);
    }
  }
}

std::vector<Stage> cut_into_stages(const TaskGraph& graph, const Placement& placement, std::string_view prefix) {
  std::vector<Stage> stages;
  cut_block(graph, placement, placement.order, stages);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    stages[i].name = fmt::format("{}{}", prefix, i);
  }
  return stages;
}

Placement placement_of(const TaskGraph& graph, const std::vector<Stage>& stages) {
  Placement placement{Labels(graph.tasks.size(), kNone<DeviceId>), {}, {}};
  IdVector<TaskId, bool> listed(graph.tasks.size(), false);
  for (const Stage& stage : stages) {
    for (const TaskId task : stage.tasks) {
      listed[graph.top_of(task)] = true;
      for (const TaskId id : graph.subtree(task)) {
        placement.device[id] = stage.device;
      }
    }
  }

  IdVector<TaskId, std::size_t> waiting(graph.tasks.size());
  IdVector<TaskId, std::vector<TaskId>> unlisted_after(graph.tasks.size());
  std::set<TaskId> ready;
  for (const TaskId task : graph.top_level) {
    if (!listed[task]) {
      waiting[task] = graph.tasks[task].after.size();
      for (const TaskId earlier : graph.tasks[task].after) {
        unlisted_after[earlier].push_back(task);
      }
      if (waiting[task] == 0) {
        ready.insert(task);
      }
    }
  }
  IdVector<TaskId, bool> done(graph.tasks.size(), false);
  const auto run = [&](TaskId task) {
    if (!done[task]) {
      done[task] = true;
      placement.order.push_back(task);
      for (const TaskId later : unlisted_after[task]) {
        if (--waiting[later] == 0) {
          ready.insert(later);
        }
      }
    }
  };
  const auto run_ready = [&] {
    while (!ready.empty()) {
      run(ready.extract(ready.begin()).value());
    }
  };
  for (const Stage& stage : stages) {
    run_ready();
    for (const TaskId task : stage.tasks) {
      run(graph.top_of(task));
    }
  }
  run_ready();
  placement.home = homes_with_first_users(graph, placement.device);
  return placement;
}

}  // namespace cleave
