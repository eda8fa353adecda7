#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "graph/constraints.h"
#include "graph/operator_support.h"
#include "planner/resolve.h"
#include "planner/selector.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

/// A returned view runs on the device of its base, so the base must avoid the devices that do not support the view.
void restrict_bases(const TaskGraph& graph, std::vector<Restriction>& restrictions) {
  for (const ResultView& each : graph.result_views) {
    if (const Task& view = graph.tasks[each.view]; view.lacking.any()) {
      restrictions.push_back(
          {each.base_maker, ~view.lacking,
           fmt::format("makes a result that {} must view in place, which not every device supports", view.name)});
    }
  }
}

/// Whether a device is known to have no kernel for a task. A user who names the operator in `supported_ops` knows
/// better.
bool lacks_kernel(const Devices& devices, DeviceId id, const Task& task) {
  const Device& device = devices[id];
  if (device.supported_ops && std::ranges::count(*device.supported_ops, task.op) > 0) {
    return false;
  }
  if (task.kernels == Kernels::kOnlyOnCuda) {
    return device.device == "cpu" || device.device.starts_with("sim:");
  }
  return task.kernels == Kernels::kNotOnCuda && devices.is_like_cuda(id);
}

/// What no listed device has a kernel for runs on the host, with all that must stay with it, if the inputs are there.
void fall_back_to_the_caller(TaskGraph& graph, const Devices& devices) {
  if (devices[devices.caller()].device != "cpu") {
    return;
  }
  const IdVector<TaskId, TaskId> leaders = together_leaders(graph);
  std::map<TaskId, TaskId> causes;  // By leader.
  for (const TaskId id : graph.tasks.ids()) {
    const auto lacks_it = [&](DeviceId device) { return lacks_kernel(devices, device, graph.tasks[id]); };
    if (graph.tasks[id].kernels == Kernels::kNotOnCuda && std::ranges::all_of(devices.offered(), lacks_it)) {
      causes.try_emplace(leaders[id], id);
    }
  }
  for (const TaskId id : graph.tasks.ids()) {
    if (const auto cause = causes.find(leaders[id]); cause != causes.end() && !graph.tasks[id].on_caller) {
      graph.tasks[id].on_caller = true;
      graph.tasks[id].restriction = graph.tasks[cause->second].name + " has no kernel for CUDA";
    }
  }
}

void add_support(Model& model, const Devices& devices, bool require_full, std::vector<Restriction>& restrictions) {
  for_each_node_info(model, [&](TaskId task, const NodeInfo& node) {
    DeviceSet& lacking = model.graph.tasks[task].lacking;
    for (const DeviceId id : devices.offered()) {
      const std::string_view key = objection_to_all_forms(devices[id], node);
      if (lacking[index(id)] || (key.empty() && !lacks_kernel(devices, id, model.graph.tasks[task]))) {
        continue;
      }
      lacking.set(index(id));
      restrictions.push_back({task, DeviceSet().set().reset(index(id)),
                              key.empty() ? fmt::format("has no kernel for {}", devices[id].name)
                                          : fmt::format("is not supported on {}, by its {}", devices[id].name, key)});
    }
  });
  if (!require_full) {
    return;
  }
  // The last of several devices is the fallback, which full support does without.
  const std::size_t offered = devices.offered_set().count();
  const DeviceSet accelerators = ~(DeviceSet().set() << std::max<std::size_t>(offered - 1, 1));
  std::map<std::string, std::size_t> counts;
  for (const Task& task : model.graph.tasks) {
    if ((task.lacking & accelerators) == accelerators) {
      ++counts[task.op];
    }
  }
  std::vector<std::string> listed;
  listed.reserve(counts.size());
  for (const auto& [op, count] : counts) {
    listed.push_back(fmt::format("{} ({})", op, count_of(count, "node")));
  }
  if (!listed.empty()) {
    fail("require_full_support is set, and these operators are not supported: {}\n  unset it to run them on a fallback",
         fmt::join(listed, ", "));
  }
}

void add_pins(const TaskGraph& graph, const Devices& devices, const PlanOptions& config,
              std::vector<Restriction>& restrictions) {
  std::map<TaskId, Restriction> pins;
  for (const auto& [target, tasks] : select_widest_first(graph, config.pin, "pin", Idle::kRefused)) {
    const DeviceId device = devices.find(target->second);
    if (!devices.is_offered(device)) {
      fail("pin puts {} on '{}', which is not among the devices\n  they are: {}", target->first, target->second,
           fmt::join(devices.offered_names(), ", "));
    }
    const std::string why = fmt::format("is pinned to {}, by the pin on {}", devices[device].name, target->first);
    for (const TaskId task : tasks) {
      pins.insert_or_assign(task, Restriction{task, DeviceSet().set(index(device)), why});
    }
  }
  for (const auto& [task, pin] : pins) {
    restrictions.push_back(pin);
  }
}

/// Keeps each region on one rank, since ranks (processes) do not share control flow, and only rank 0 has the module. A
/// region stays on one device if one can take it all, and otherwise on the first rank that can.
void keep_regions_on_one_rank(TaskGraph& graph, const Devices& devices, std::vector<Restriction>& restrictions) {
  std::map<std::int64_t, DeviceSet> ranks;
  for (const DeviceId id : devices.ids()) {
    ranks[devices[id].rank].set(index(id));
  }
  if (ranks.size() == 1) {
    return;
  }
  IdVector<TaskId, DeviceSet> allowed(graph.tasks.size(), DeviceSet().set());
  for (const Restriction& each : restrictions) {
    allowed[each.task] &= each.allowed;
  }
  int open_blocks = 0;
  for (const TaskId top : graph.top_level) {
    open_blocks += graph.tasks[top].op == "prim::Enter" ? 1 : graph.tasks[top].op == "prim::Exit" ? -1 : 0;
    KeepTogether group{{}, "a branch or a loop stays on one rank"};
    DeviceSet common = DeviceSet().set();
    bool needs_the_caller = open_blocks > 0;
    for (const TaskId id : graph.subtree(top)) {
      const Task& task = graph.tasks[id];
      needs_the_caller = needs_the_caller || task.kind == TaskKind::kGlue || task.on_caller;
      if (task.kind == TaskKind::kCompute && !task.on_caller) {
        group.tasks.push_back(id);
        common &= allowed[id];
      }
    }
    const auto able = std::ranges::find_if(ranks, [&](const auto& rank) {
      return needs_the_caller ||
             std::ranges::all_of(group.tasks, [&](TaskId id) { return (allowed[id] & rank.second).any(); });
    });
    if (needs_the_caller || (common.none() && able != ranks.end())) {
      for (const TaskId id : group.tasks) {
        restrictions.push_back(
            {id, able->second, fmt::format("is in a branch, a loop or a with block that needs rank {}", able->first)});
      }
    } else if (group.tasks.size() > 1) {
      graph.keep_together.push_back(std::move(group));
    }
  }
}

}  // namespace

std::string_view objection_to_all_forms(const Device& device, const NodeInfo& node) {
  std::string_view key = objection(device, node);
  if (key.empty() && node.op == "aten::addmm") {
    const Device lists{.device = {}, .supported_ops = device.supported_ops, .unsupported_ops = device.unsupported_ops};
    key = objection(lists, {{}, "aten::mm", "default", {}, {}, {}});
    if (key.empty()) {
      key = objection(lists, {{}, "aten::add", "Tensor", {}, {}, {}});
    }
  }
  return key;
}

void for_each_node_info(const Model& model, const std::function<void(TaskId, const NodeInfo&)>& visit) {
  for (const TaskId id : model.graph.tasks.ids()) {
    const Task& task = model.graph.tasks[id];
    if (task.kind != TaskKind::kCompute || !task.needs_support) {
      continue;
    }
    NodeInfo info{
        task.name, task.op, task.overload, task.module, {}, {}, model.nodes.size() == 0 ? nullptr : model.nodes[id]};
    if (model.signatures.size() == 0 || model.signatures[id].empty()) {
      visit(id, info);
      continue;
    }
    for (const Signature& signature : model.signatures[id]) {
      std::tie(info.inputs, info.outputs) = signature;
      visit(id, info);
    }
  }
}

void apply_restrictions(const Devices& devices, const PlanOptions& config, Model& model) {
  std::vector<Restriction> restrictions;
  add_support(model, devices, config.require_full_support, restrictions);
  restrict_bases(model.graph, restrictions);
  add_pins(model.graph, devices, config, restrictions);
  if (!config.keep_together.empty()) {
    const Selector select(model.graph);
    for (const std::string& name : config.keep_together) {
      model.graph.keep_together.push_back({select(name, "keep_together"), "keep_together has " + name});
    }
  }
  fall_back_to_the_caller(model.graph, devices);
  keep_regions_on_one_rank(model.graph, devices, restrictions);
  restrict_tasks(model.graph, devices, std::move(restrictions));
  follow_device_map(devices, config, model);
}

}  // namespace cleave
