#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_set>

#include "cost/memory.h"
#include "graph/constraints.h"
#include "graph/operator_support.h"
#include "partition/grouping.h"
#include "partition/strategy.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// Each device in turn takes what it supports from what is left, and gives back the groups that are too small and
/// whatever it has no room for. Tasks that must stay together are taken and given back as one, through their leader.
class Capability {
 public:
  Capability(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options)
      : graph_(graph),
        devices_(devices),
        options_(options),
        leaders_(together_leaders(graph)),
        needs_(memory_alone(graph)),
        owner_(graph.tasks.size(), kNone<DeviceId>),
        reasons_(graph.tasks.size(), Reason::kFirstChoice),
        settled_{{graph.top_level, false}} {}

  std::optional<Placement> run() && {
    Placement placement;
    for (const DeviceId device : devices_.ids()) {
      device_ = device;
      placement = take_what_fits();
      settled_ = groups_;
    }
    if (!fits_everywhere(placement)) {
      placement.order = graph_.top_level;  // Grouping reorders tasks, which can keep more tensors alive.
    }
    return fits_everywhere(placement) ? std::optional(std::move(placement)) : std::nullopt;
  }

 private:
  Placement take_what_fits() {
    std::vector<TaskId> optional;  // Leaders that a later device could take, in program order.
    for (const TaskId id : graph_.tasks.ids()) {
      const Task& task = graph_.tasks[id];
      if (task.kind == TaskKind::kCompute && leaders_[id] == id && owner_[id] == kNone<DeviceId> &&
          task.allows(device_, devices_.caller())) {
        owner_[id] = device_;
        if (next_device(id) != kNone<DeviceId>) {
          optional.push_back(id);
        }
      }
    }
    const IdVector<TaskId, DeviceId> everything = owner_;
    const IdVector<TaskId, Reason> earlier_reasons = reasons_;
    const auto keep_first = [&](std::size_t count) {
      owner_ = everything;
      reasons_ = earlier_reasons;
      for (std::size_t i = 0; i < optional.size(); ++i) {
        reasons_[optional[i]] = Reason::kFirstChoice;
        const Task& task = graph_.tasks[optional[i]];
        if (i >= count || (task.parent == kNone<TaskId> && needs_[optional[i]].total() > devices_.capacity(device_))) {
          give_back(optional[i], Reason::kNoRoom);
        }
      }
      Placement placement = form_groups();
      for (std::size_t i = 0; i < optional.size(); ++i) {
        if (owner_[optional[i]] == device_) {
          reasons_[optional[i]] = earlier_reasons[optional[i]];
        }
      }
      return with_reasons(std::move(placement));
    };

    Placement placement = keep_first(optional.size());
    if (fits(placement)) {
      return placement;
    }
    std::size_t fitting = 0;
    for (std::size_t too_many = optional.size(); too_many - fitting > 1;) {
      const std::size_t middle = fitting + ((too_many - fitting) / 2);
      if (fits(keep_first(middle))) {
        fitting = middle;
      } else {
        too_many = middle;
      }
    }
    return keep_first(fitting);
  }

  /// Groups the tasks that the device has taken. Giving tasks back changes the groups, so it repeats until none goes.
  Placement form_groups() {
    for (;;) {
      check_interrupt();
      Placement placement = make_placement(graph_, labels(), {});
      IdVector<TaskId, Support> support(graph_.tasks.size(), Support::kNo);
      for (const TaskId task : graph_.top_level) {
        const std::optional<DeviceId> sole = sole_device(graph_, placement.device, task);
        support[task] = sole == device_ ? Support::kYes : sole == kNone<DeviceId> ? Support::kEither : Support::kNo;
      }
      groups_ = group_supported(graph_, support, settled_);
      for (const Group& group : groups_) {
        placement.order.insert(placement.order.end(), group.tasks.begin(), group.tasks.end());
      }
      bool changed = false;
      for (const Stage& stage : cut_into_stages(graph_, placement)) {
        // With full support required, a group that is too small has nowhere better to go.
        if (stage.device == device_ && !options_.keys.require_full_support) {
          changed = drop_if_small(stage) || (options_.keys.remove_bookend_non_compute_ops && trim(stage)) || changed;
        }
      }
      if (!changed) {
        return placement;
      }
    }
  }

  bool drop_if_small(const Stage& stage) {
    std::vector<TaskId> operators;
    std::int64_t computing = 0;
    bool may_stand_alone = options_.keys.allows_single_node_partition;
    for (const TaskId root : stage.tasks) {
      for (const TaskId id : graph_.subtree(root)) {
        const Task& task = graph_.tasks[id];
        if (task.kind == TaskKind::kCompute) {
          operators.push_back(id);
          computing += computes(id) ? 1 : 0;
          may_stand_alone |= op_matches_any(options_.keys.allowed_single_node_partition_ops, task.op, task.overload);
        }
      }
    }
    const bool too_small = (computing <= 1 && !may_stand_alone) ||
                           (options_.keys.min_block_size > 1 && computing < options_.keys.min_block_size);
    if (!too_small || std::ranges::any_of(operators, [&](TaskId id) { return next_device(id) == kNone<DeviceId>; })) {
      return false;
    }
    for (const TaskId id : operators) {
      give_back(id, Reason::kSmallGroup);
    }
    return true;
  }

  /// Gives back the tasks that do not compute, such as views, unless they lie between two of the stage's tasks that do.
  bool trim(const Stage& stage) {
    std::unordered_set<TaskId> downstream;
    std::unordered_set<TaskId> upstream;
    for (const TaskId id : stage.tasks) {
      if (computes(id) ||
          std::ranges::any_of(graph_.tasks[id].inputs, [&](TaskId each) { return downstream.contains(each); })) {
        downstream.insert(id);
      }
    }
    bool changed = false;
    for (const TaskId id : std::views::reverse(stage.tasks)) {
      if (computes(id) || upstream.contains(id)) {
        upstream.insert(id);
        upstream.insert(graph_.tasks[id].inputs.begin(), graph_.tasks[id].inputs.end());
      }
      // Keep a task that is tied to others: giving it back would give them back too, and they may compute.
      if (graph_.tasks[id].kind == TaskKind::kCompute && !(downstream.contains(id) && upstream.contains(id)) &&
          !bound_.contains(id) && next_device(id) != kNone<DeviceId>) {
        give_back(id, Reason::kBookend);
        changed = true;
      }
    }
    return changed;
  }

  [[nodiscard]] bool computes(TaskId root) const {
    for (const TaskId id : graph_.subtree(root)) {
      const Task& task = graph_.tasks[id];
      if (task.kind == TaskKind::kCompute && task.op != "aten::view" &&
          !op_matches_any(options_.keys.non_compute_ops, task.op, task.overload)) {
        return true;
      }
    }
    return false;
  }

  void give_back(TaskId task, Reason reason) {
    owner_[leaders_[task]] = kNone<DeviceId>;
    reasons_[leaders_[task]] = reason;
  }

  /// The first device after the present one that could take a task.
  [[nodiscard]] DeviceId next_device(TaskId task) const {
    for (const DeviceId id : devices_.ids()) {
      if (id > device_ && graph_.tasks[task].allows(id, devices_.caller()) &&
          (devices_.is_offered(id) || !graph_.tasks[task].allows(device_, devices_.caller()))) {
        return id;
      }
    }
    return kNone<DeviceId>;
  }

  /// Each task's device so far. A task that no device has taken counts as being on the next device that could take it.
  [[nodiscard]] Labels labels() const {
    Labels result(graph_.tasks.size(), devices_.caller());
    for (const TaskId id : graph_.tasks.ids()) {
      if (graph_.tasks[id].kind == TaskKind::kCompute) {
        result[id] = owner_[leaders_[id]] == kNone<DeviceId> ? next_device(id) : owner_[leaders_[id]];
      }
    }
    return result;
  }

  [[nodiscard]] Placement with_reasons(Placement placement) const {
    for (const TaskId id : graph_.tasks.ids()) {
      placement.reason.add(reasons_[leaders_[id]]);
    }
    return placement;
  }

  [[nodiscard]] bool fits(const Placement& placement) const {
    return devices_.capacity(device_) == kUnlimited ||
           exact_memory(graph_, devices_, placement).memory[device_].peak <= devices_.capacity(device_);
  }

  [[nodiscard]] bool fits_everywhere(const Placement& placement) const {
    return within_memory(devices_, exact_memory(graph_, devices_, placement).memory);
  }

  [[nodiscard]] std::unordered_set<TaskId> find_bound() const {
    std::unordered_set<TaskId> bound;
    for (const KeepTogether& group : graph_.keep_together) {
      bound.insert(group.tasks.begin(), group.tasks.end());
    }
    return bound;
  }

  const TaskGraph& graph_;
  const Devices& devices_;
  const StrategyOptions& options_;
  IdVector<TaskId, TaskId> leaders_;
  std::unordered_set<TaskId> bound_ = find_bound();
  IdVector<TaskId, TaskMemory> needs_;
  IdVector<TaskId, DeviceId> owner_;  ///< By leader.
  IdVector<TaskId, Reason> reasons_;  ///< By leader: why an earlier device gave it back.
  std::vector<Group> settled_;        ///< The groups of the earlier devices, and what lies between them.
  std::vector<Group> groups_;
  DeviceId device_{};
};

}  // namespace

Placement place_by_capability(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options) {
  if (std::optional<Placement> placement = Capability(graph, devices, options).run()) {
    return *std::move(placement);
  }
  fail_to_fit(Lowering(graph, devices, options.model),
              [&](const Devices& larger) { return Capability(graph, larger, options).run().has_value(); });
}

}  // namespace cleave
