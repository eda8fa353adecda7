#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "cost/bounds/obstacle.h"
#include "cost/memory.h"
#include "partition/strategy.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kMostTasksPlaced = 4'000'000;

/// Bisects, in at most `tries` steps, for the fewest extra bytes on each device that fit the model. `enough` does.
Bytes shortfall(const Devices& devices, const std::function<bool(const Devices&)>& fits, Bytes enough,
                std::size_t tries) {
  for (Bytes too_little = 0; enough - too_little > 1 && tries-- > 0;) {
    const Bytes middle = too_little + (enough - too_little) / 2;
    if (fits(devices.enlarged(middle))) {
      enough = middle;
    } else {
      too_little = middle;
    }
  }
  return enough;
}

/// Throws if the operators that can run only on `device` exceed its memory by themselves.
void check_confined(const TaskGraph& graph, const Devices& devices, DeviceId device, const std::string& growth) {
  Labels labels(graph.tasks.size(), devices.caller());
  const Task* confined = nullptr;
  for (const TaskId id : graph.tasks.ids()) {
    const Task& task = graph.tasks[id];
    if (task.kind == TaskKind::kCompute && !task.restriction.empty() &&
        task.allowed == DeviceSet().set(index(device))) {
      labels[id] = device;
      if (confined == nullptr) {
        confined = &task;
      }
    }
  }
  if (confined == nullptr || device == devices.caller()) {
    return;
  }
  const Placement placement = make_placement(graph, std::move(labels), graph.top_level);
  if (const Bytes peak = exact_memory(graph, devices, placement).memory[device].peak; peak > devices.capacity(device)) {
    fail_to_place("the nodes that can go only on {} need {}, and its memory is {}\n  {} {}\n  lift that, or {}",
                  devices[device].name, format_bytes(peak), format_bytes(devices.capacity(device)), confined->name,
                  confined->restriction, growth);
  }
}

std::string describe_obstacle(const Lowering& lowering, const Obstacle& obstacle) {
  constexpr std::size_t kMostNamed = 4;
  const auto name = [&](const Obstacle::Item& item) {
    const std::string& own = lowering.graph.tasks[lowering.task_of[item.node]].name;
    return item.nodes == 1
               ? own
               : fmt::format("{} with the {} that must stay beside it", own, count_of(item.nodes - 1, "node"));
  };
  const Obstacle::Item& first = obstacle.items.front();
  if (obstacle.kind == Obstacle::Kind::kItem) {
    return fmt::format("{} needs {}, which is more than any device that it may use has", name(first),
                       format_bytes(first.load.total()));
  }
  if (obstacle.kind == Obstacle::Kind::kTotal) {
    return fmt::format("the {} take {}, and {} needs {} more while it runs",
                       lowering.devices.memory_model() == MemoryModel::kPeak ? "weights" : "weights and outputs",
                       format_bytes(obstacle.size), name(first), format_bytes(first.load.working));
  }
  std::vector<std::string> named;
  for (const Obstacle::Item& item : obstacle.items | std::views::take(kMostNamed)) {
    named.push_back(fmt::format("{} ({})", name(item), format_bytes(item.load.total())));
  }
  return fmt::format("the {} largest nodes cannot be shared out among the devices: {}{}", obstacle.items.size(),
                     fmt::join(named, ", "), named.size() < obstacle.items.size() ? ", and smaller ones" : "");
}

}  // namespace

void fail_to_fit(const Lowering& lowering, const std::function<bool(const Devices&)>& fits, bool is_proved) {
  const TaskGraph& graph = lowering.graph;
  const Devices& devices = lowering.devices;
  DeviceId largest{};
  Bytes offered = 0;
  Bytes reserved = 0;
  for (const DeviceId id : devices.offered()) {
    reserved += devices.reserve(id);
    if (devices.capacity(id) > devices.capacity(largest)) {
      largest = id;
    }
    offered += std::min(devices.capacity(id), kUnlimited - offered);
  }
  const MemoryUses whole = exact_memory(graph, devices, all_on(graph, devices, largest)).memory;
  Bytes needed = 0;
  Bytes enough = 0;
  for (const DeviceId id : devices.ids()) {
    needed += devices.is_offered(id) ? whole[id].peak : 0;
    enough += whole[id].peak;
  }
  while (!fits(devices.enlarged(enough)) && enough < kUnlimited / 8) {
    enough = (2 * enough) + 1;
  }
  const Bytes extra = shortfall(devices, fits, enough, std::max<std::size_t>(4, kMostTasksPlaced / graph.tasks.size()));
  const std::string growth = fmt::format("give each device {} more ({} bytes)", format_bytes(extra), extra);
  for (const DeviceId id : devices.offered()) {
    check_confined(graph, devices, id, growth);
  }
  if (offered == kUnlimited) {
    fail_to_place(
        "the devices with a limit have too little for the inputs, the results and what cannot go elsewhere\n  {}",
        growth);
  }

  const IdVector<TaskId, TaskMemory> needs = memory_alone(graph);
  const TaskId task = std::ranges::max(graph.tasks.ids(), {}, [&](TaskId id) {
    return graph.tasks[id].kind == TaskKind::kCompute ? needs[id].total() : -1;
  });
  const TaskMemory& need = needs[task];
  const std::string model =
      fmt::format("the model needs {}, and the devices offer {} in all{}", format_bytes(needed), format_bytes(offered),
                  reserved > 0 ? fmt::format(", beside {} of reserve", format_bytes(reserved)) : "");
  const std::string node = fmt::format("{} needs {}", graph.tasks[task].name, format_bytes(need.total()));
  const std::string parts =
      fmt::format("weights {}, inputs {}, outputs {}, workspace {}", format_bytes(need.weights),
                  format_bytes(need.inputs), format_bytes(need.outputs), format_bytes(need.workspace));
  const std::string remedy = fmt::format("{}, or add the host with --device cpu", growth);
  if (need.total() > devices.capacity(largest)) {
    fail_to_place("one node does not fit: {}, and the largest device, {}, has {}\n  {}\n  {}\n  {}", node,
                  devices[largest].name, format_bytes(devices.capacity(largest)), parts, model, remedy);
  }
  const std::optional<Obstacle> obstacle = find_obstacle(lowering.problem);
  std::string proof = "it is not proved that none fits, as the weights and each node's own tensors leave room";
  if (obstacle) {
    proof = "this is proved: " + describe_obstacle(lowering, *obstacle);
  } else if (is_proved) {
    proof = "this is proved: with the weights and each node's own tensors, every placement passes some device's memory";
  }
  fail_to_place("no placement fits{}: {}\n  {}\n  the largest node, {}: {}\n  {}",
                obstacle || is_proved ? "" : " that the search could find", model, proof, node, parts, remedy);
}

}  // namespace cleave
