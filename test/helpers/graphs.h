#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "graph/placement.h"

namespace cleave::test {

/// Builds a sized task graph by hand: an entry, operators that each make one value, and an exit.
class GraphBuilder {
 public:
  explicit GraphBuilder(Bytes input_bytes) {
    add_task("input", TaskKind::kGlue, {});
    make({.bytes = input_bytes, .storage = input_bytes});
  }

  static ValueId input() { return ValueId{}; }

  ValueId another_input(Bytes bytes) {
    return graph_.steps.front().makes.emplace_back(
        graph_.values.add({.maker = TaskId{}, .bytes = bytes, .storage = bytes}));
  }

  /// An operator named op1, op2 and so on.
  ValueId op(const std::vector<ValueId>& inputs, Bytes output, Bytes weight = 0, Bytes workspace = 0) {
    const TaskId task = add_task(fmt::format("op{}", graph_.tasks.size()), TaskKind::kCompute, inputs);
    graph_.steps.back().workspace = workspace;
    if (weight > 0) {
      const WeightId id = graph_.weights.add({fmt::format("w{}", index(task)), weight, task});
      last_weight_ = graph_.values.add({.bytes = weight, .weight = id});
      graph_.steps.back().uses.push_back({last_weight_, Use::Kind::kRead});
    }
    return make({.bytes = output, .storage = output});
  }

  ValueId view(ValueId base, Bytes bytes) {
    add_task(fmt::format("view{}", graph_.tasks.size()), TaskKind::kCompute, {base});
    return make({.bytes = bytes, .base = base});
  }

  [[nodiscard]] ValueId last_weight() const { return last_weight_; }
  Task& last_task() { return graph_.tasks[graph_.top_level.back()]; }
  Step& last_step() { return graph_.steps.back(); }

  TaskGraph finish(const std::vector<ValueId>& outputs) {
    const std::vector<TaskId> all = graph_.top_level;
    graph_.tasks[add_task("output", TaskKind::kGlue, outputs)].after = all;
    return std::move(graph_);
  }

 private:
  TaskId add_task(const std::string& name, TaskKind kind, const std::vector<ValueId>& inputs) {
    const TaskId id = graph_.tasks.add({.name = name, .op = "op", .kind = kind, .on_caller = kind == TaskKind::kGlue});
    Task& task = graph_.tasks[id];
    task.end = graph_.tasks.next_id();
    task.first_step = graph_.steps.size();
    task.last_step = task.first_step + 1;
    graph_.top_level.push_back(id);
    graph_.steps.push_back({.task = id});
    for (const ValueId value : inputs) {
      graph_.steps.back().uses.push_back({value, Use::Kind::kRead});
      if (graph_.values[value].maker != kNone<TaskId>) {
        task.after.push_back(graph_.values[value].maker);
      }
    }
    return id;
  }

  ValueId make(Value value) {
    value.maker = graph_.steps.back().task;
    return graph_.steps.back().makes.emplace_back(graph_.values.add(value));
  }

  TaskGraph graph_;
  ValueId last_weight_ = kNone<ValueId>;
};

/// sim:0, sim:1 and so on with these limits, and then perhaps the host. The caller is on the host.
inline Devices devices_with(const std::vector<Bytes>& limits, bool host = false,
                            MemoryModel model = MemoryModel::kPeak) {
  std::vector<Device> devices;
  devices.reserve(limits.size() + 1);
  for (const Bytes limit : limits) {
    devices.push_back(device(fmt::format("sim:{}", devices.size()), limit));
  }
  if (host) {
    devices.push_back(device("cpu"));
  }
  return {devices, "cpu", model};
}

/// Program order, with one device number for each operator.
inline Placement placed(const TaskGraph& graph, const Devices& devices, const std::vector<int>& labels) {
  Labels all(graph.tasks.size(), devices.caller());
  for (std::size_t i = 0; i < labels.size(); ++i) {
    all[static_cast<TaskId>(i + 1)] = static_cast<DeviceId>(labels[i]);
  }
  return make_placement(graph, std::move(all), graph.top_level);
}

}  // namespace cleave::test
