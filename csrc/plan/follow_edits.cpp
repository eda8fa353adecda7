#include "plan/follow_edits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "graph/constraints.h"
#include "graph/placement.h"
#include "plan/edits.h"
#include "plan/resolve.h"
#include "support/fail.h"

namespace cleave {
namespace {

constexpr const char* kEdited = "was put there by an edit of the plan";

template <class Visit>
void for_each_recorded(const Plan& plan, const TaskGraph& graph, const Visit& visit) {
  std::unordered_map<std::string_view, const Plan::Node*> nodes;
  for (const Plan::Node& node : plan.nodes) {
    nodes[node.name] = &node;
  }
  for (const TaskId id : graph.tasks.ids()) {
    if (const auto found = nodes.find(graph.tasks[id].name); found != nodes.end()) {
      visit(id, *found->second);
    }
  }
}

class Editor {
 public:
  Editor(const Plan& plan, const TaskGraph& graph, const Devices& devices)
      : plan_(plan),
        graph_(graph),
        devices_(devices),
        stages_(stages_of(plan, graph, devices)),
        placement_(placement_of(graph, stages_)) {
    for (const TaskId id : graph.tasks.ids()) {
      if (const Task& task = graph.tasks[id]; task.kind == TaskKind::kCompute) {
        tasks_.push_back(id);
        leaves_.emplace_back(task.module, task.name, index(placement_.device[id]));
      }
    }
    for (const auto& entry : plan.modules) {
      entries_.insert(entry.first);
    }
  }

  Decision run() && {
    verify(graph_, devices_, placement_, stages_, {});
    const Edits edits = edits_of(plan_);
    if (edits.stages) {
      follow_stages(edits.modules);
    } else if (edits.modules) {
      follow_modules();
    }
    label_the_rest();
    restore_homes(plan_, graph_, devices_, placement_);
    if (!edits.stages && why_.empty() && plan_.homes.empty()) {
      restore_copies();
    }
    std::unordered_map<std::string_view, std::string_view> old;
    for (const Plan::Reason& reason : plan_.reasons) {
      for (const std::string& node : reason.nodes) {
        old[node] = reason.why;
      }
    }
    const auto why = [&](TaskId id) {
      const auto found = old.find(graph_.tasks[id].name);
      return why_.contains(id) ? why_.at(id) : std::string(found == old.end() ? kEdited : found->second);
    };
    return {.placement = std::move(placement_), .stages = std::move(stages_), .reasons = group_reasons(graph_, why)};
  }

 private:
  /// The device that `modules` asks for, for each task under an entry that disagrees with the stages.
  [[nodiscard]] std::map<TaskId, DeviceId> wishes() const {
    std::map<TaskId, DeviceId> wished;
    for (const Move& move : moves_of(plan_, leaves_)) {
      const DeviceId device = devices_.find(move.device);
      if (device == kNone<DeviceId>) {
        fail("modules puts '{}' on '{}', which is not among the plan's devices\n  they are: {}", move.name, move.device,
             fmt::join(devices_.offered_names(), ", "));
      }
      for (const std::size_t leaf : move.leaves) {
        const std::vector<std::string_view>& holders = leaves_[leaf].holders;
        const auto own = std::ranges::find(holders, move.name);
        const bool has_own_entry = std::any_of(own == holders.end() ? holders.begin() : own + 1, holders.end(),
                                               [&](std::string_view each) { return entries_.contains(each); });
        if (graph_.tasks[tasks_[leaf]].allows(device, devices_.caller()) || !has_own_entry) {
          wished[tasks_[leaf]] = device;
        }
      }
    }
    return wished;
  }

  void follow_stages(bool modules_too) {
    if (!modules_too) {  // Unedited, `modules` shows the old placement, so a difference marks a moved task.
      for (const Move& move : moves_of(plan_, leaves_)) {
        for (const std::size_t leaf : move.leaves) {
          if (devices_.find(move.device) != placement_.device[tasks_[leaf]]) {
            why_[tasks_[leaf]] = kEdited;
          }
        }
      }
      return;
    }
    for (const auto& [task, device] : wishes()) {
      if (placement_.device[task] != device) {
        fail(
            "both were edited, and modules puts {} on {} while stages has it on {}\n  undo the edit to one of them, or "
            "remove the key modules",
            graph_.tasks[task].name, devices_[device].name, devices_[placement_.device[task]].name);
      }
    }
  }

  void follow_modules() {
    const std::map<TaskId, DeviceId> wished = wishes();
    const IdVector<TaskId, TaskId> leaders = together_leaders(graph_);
    std::map<TaskId, TaskId> first_moved;  // By leader.
    for (const auto& [task, device] : wished) {
      if (const Task& each = graph_.tasks[task]; !each.allows(device, devices_.caller())) {
        fail("{} cannot go on {}: {}\n  give it an entry of its own in modules, as in \"{}\": \"{}\"", each.name,
             devices_[device].name,
             each.on_caller ? "it runs where the inputs are, as " + each.restriction : "it " + each.restriction,
             each.name, devices_[placement_.device[task]].name);
      }
      if (std::exchange(placement_.device[task], device) != device) {
        why_[task] = kEdited;
        first_moved.try_emplace(leaders[task], task);
      }
    }
    for (const TaskId task : tasks_) {
      if (const auto moved = first_moved.find(leaders[task]); moved != first_moved.end() && !wished.contains(task)) {
        placement_.device[task] = placement_.device[moved->second];
        why_[task] = fmt::format("stays with {}, which {}", graph_.tasks[moved->second].name, kEdited);
      }
    }
    if (!why_.empty()) {
      const std::string first = stages_.front().name;
      stages_ = cut_into_stages(graph_, placement_, first.substr(0, first.find_last_not_of("0123456789") + 1));
    }
  }

  /// Labels the tasks that need no device too, since the memory model reads their labels.
  void label_the_rest() {
    for (const Stage& stage : stages_) {
      for (const TaskId task : stage.tasks) {
        for (const TaskId id : graph_.subtree(task)) {
          placement_.device[id] = stage.device;
        }
      }
    }
    for (const TaskId id : graph_.tasks.ids()) {
      DeviceId& label = placement_.device[id];
      if (label == kNone<DeviceId> || graph_.tasks[id].kind == TaskKind::kGlue) {
        label = devices_.caller();
      }
    }
  }

  void restore_copies() {
    for (std::size_t number = 0; number < stages_.size(); ++number) {
      const std::vector<int>& ids = plan_.stages[number].logical_device_ids;
      const auto is_gone = [&](int id) { return id < 0 || !devices_.is_offered(static_cast<DeviceId>(id)); };
      if (ids.empty() || static_cast<DeviceId>(ids[0]) != stages_[number].device || std::ranges::any_of(ids, is_gone)) {
        placement_.copies.clear();
        return;
      }
      placement_.copies.resize(std::max(placement_.copies.size(), ids.size() - 1), placement_.device);
      for (std::size_t copy = 1; copy < ids.size(); ++copy) {
        for (const TaskId task : stages_[number].tasks) {
          assign(graph_, devices_, task, static_cast<DeviceId>(ids[copy]), placement_.copies[copy - 1]);
        }
      }
    }
  }

  const Plan& plan_;
  const TaskGraph& graph_;
  const Devices& devices_;
  std::vector<Stage> stages_;
  Placement placement_;
  std::vector<TaskId> tasks_;  ///< The compute tasks, parallel to `leaves_`.
  std::vector<Leaf> leaves_;
  std::set<std::string_view> entries_;
  std::map<TaskId, std::string> why_;  ///< The reason to report for each task that has moved.
};

}  // namespace

Plan with_caller_offered(Plan plan) {
  const Devices devices = devices_of(plan);
  const auto is_caller = [&](const std::string& name) { return devices.find(name) == devices.caller(); };
  if (!devices.is_offered(devices.caller()) &&
      (std::ranges::any_of(plan.stages, is_caller, &Plan::Stage::device) ||
       std::ranges::any_of(plan.modules, [&](const auto& entry) { return is_caller(entry.second); }) ||
       std::ranges::any_of(
           plan.homes, [&](const auto& entry) { return is_caller(entry.second == kDisk ? "cpu" : entry.second); }))) {
    plan.devices.push_back({devices[devices.caller()].name, plan.caller, std::nullopt});
  }
  return plan;
}

void restore_support(const Plan& plan, const Devices& devices, TaskGraph& graph) {
  for_each_recorded(plan, graph, [&](TaskId id, const Plan::Node& node) {
    Task& task = graph.tasks[id];
    for (const std::string& name : node.unsupported_on) {
      if (const DeviceId device = devices.find(name); device != kNone<DeviceId>) {
        task.lacking.set(index(device));
      }
    }
    task.allowed = ~task.lacking;
    if (task.lacking.any() && !task.on_caller) {
      task.restriction = fmt::format("is not supported on {}", fmt::join(node.unsupported_on, " or "));
    }
  });
}

Costs recorded_costs(const Plan& plan, const TaskGraph& graph, const Devices& devices) {
  Costs costs{IdVector<DeviceId, IdVector<TaskId, Seconds>>(devices.size())};
  for_each_recorded(plan, graph, [&](TaskId id, const Plan::Node& node) {
    for (const auto& [name, time] : node.measured) {
      if (const DeviceId device = devices.find(name); device != kNone<DeviceId> && time < kLongestTime) {
        if (!costs.has_times(device)) {
          costs.times[device] = IdVector<TaskId, Seconds>(graph.tasks.size(), -1);
        }
        costs.times[device][id] = time;
      }
    }
  });
  const auto is_here = [&](const std::string& name) { return name.empty() || devices.find(name) != kNone<DeviceId>; };
  std::ranges::copy_if(plan.links, std::back_inserter(costs.links),
                       [&](const Link& link) { return is_here(link.from) && is_here(link.to); });
  return costs;
}

Decision follow_edits(const Plan& plan, const TaskGraph& graph, const Devices& devices) {
  return Editor(plan, graph, devices).run();
}

}  // namespace cleave
