// Turns the steps of a run into the slots and the copies of a FetchTimeline.

#include <algorithm>
#include <map>

#include "cost/fetch_timeline.h"

namespace cleave {
namespace {

/// Limits the time that a schedule takes. No fetch gains by starting further ahead.
constexpr std::size_t kMostSlotsAhead = 512;

constexpr std::uint32_t kInALoop = UINT32_MAX;

/// A number for each task's block. Each method's top level is a block, and all that is inside a loop is kInALoop.
IdVector<TaskId, std::uint32_t> number_blocks(const TaskGraph& graph) {
  IdVector<TaskId, std::uint32_t> blocks(graph.tasks.size());
  std::uint32_t count = 0;
  std::uint32_t method = 0;
  for (const TaskId id : graph.tasks.ids()) {
    const Task& task = graph.tasks[id];
    if (task.parent == kNone<TaskId>) {
      method = task.kind == TaskKind::kGlue && task.op.empty() ? ++count : method;
      blocks[id] = method;
    }
    for (const std::vector<TaskId>& block : task.blocks) {
      const std::uint32_t number = blocks[id] == kInALoop || task.op == "prim::Loop" ? kInALoop : ++count;
      for (const TaskId child : block) {
        blocks[child] = number;
      }
    }
  }
  return blocks;
}

/// Calls `visit` with the index of each step, in running order.
template <class Visit>
void for_each_step(const TaskGraph& graph, const Placement& placement, const Visit& visit) {
  for (const TaskId top : placement.order) {
    for (std::size_t at = graph.tasks[top].first_step; at < graph.tasks[top].last_step; ++at) {
      visit(at);
    }
  }
}

}  // namespace

double sharers_of(const Lowering& lowering) {
  return lowering.problem.objective == Objective::kThroughput ? static_cast<double>(lowering.devices.in_flight()) : 1;
}

FetchTimeline::FetchTimeline(const Lowering& lowering, const Placement& placement, const Costs& costs)
    : lowering_(lowering), need_(lowering.devices.size()), free_(lowering.devices.size()) {
  for (const WeightId weight : lowering.offloaded) {
    candidates_.push_back({weight});
  }
  const std::vector<std::size_t> slot_of = add_slots(placement, costs);
  add_copies(placement, slot_of);
  add_groups();
  add_needs(placement, slot_of);
}

/// Returns each step's slot.
std::vector<std::size_t> FetchTimeline::add_slots(const Placement& placement, const Costs& costs) {
  const TaskGraph& graph = lowering_.graph;
  const IdVector<TaskId, std::uint32_t> blocks = number_blocks(graph);
  std::map<DeviceId, IdVector<TaskId, Seconds>> times;
  IdVector<TaskId, double> runs(graph.tasks.size());
  for (const Step& step : graph.steps) {
    runs[step.task] += step.untaken ? 0 : 1;
  }
  IdVector<TaskId, bool> has_run(graph.tasks.size(), false);
  std::vector<std::size_t> slot_of(graph.steps.size());
  slots_.push_back({placement.order.front(), lowering_.devices.caller(), kInALoop});
  for_each_step(graph, placement, [&](std::size_t at) {
    const Step& step = graph.steps[at];
    if (graph.tasks[step.task].kind == TaskKind::kCompute) {
      const DeviceId device = placement.device[step.task];
      if (!times.contains(device)) {
        times[device] = task_times(graph, lowering_.devices, costs, device);
      }
      const bool counts = !step.untaken && lowering_.devices[device].device != "cpu";
      const Seconds time = counts ? times[device][step.task] / runs[step.task] : 0;
      const bool reads_a_candidate = std::ranges::any_of(
          step.uses, [&](const Use& use) { return lowering_.offloaded.contains(graph.values[use.value].weight); });
      if (time > 0 || reads_a_candidate || device != slots_.back().device || blocks[step.task] != slots_.back().block) {
        slots_.push_back(
            {step.task, device, blocks[step.task], time, !has_run[step.task] && blocks[step.task] != kInALoop});
      }
      has_run[step.task] = true;
      work_ += time;
    }
    slot_of[at] = slots_.size() - 1;
  });
  return slot_of;
}

void FetchTimeline::add_copies(const Placement& placement, const std::vector<std::size_t>& slot_of) {
  const TaskGraph& graph = lowering_.graph;
  std::map<ValueId, std::vector<std::size_t>> copies_of;  // For a weight, and for a view, which keeps its copy alive.
  const auto add_copy = [&](ValueId id, const Step& step, std::size_t slot) {
    const Value& value = graph.values[id];
    const DeviceId device = placement.device[step.task];
    std::vector<std::size_t>& own = copies_of[id];
    const bool is_anew = placement.refetch && value.is_attribute && !own.empty() && copies_[own.back()].first < slot;
    const std::size_t earliest = is_anew ? copies_[own.back()].first + 1 : 0;
    if (is_anew) {
      own.clear();
    }
    if (std::ranges::none_of(own, [&](std::size_t copy) { return copies_[copy].to == device; })) {
      const auto candidate = std::ranges::lower_bound(candidates_, value.weight, {}, &Candidate::weight);
      const double count = step.untaken ? 0 : graph.tasks[step.task].frequency / sharers_of(lowering_);
      own.push_back(copies_.size());
      copies_.push_back({static_cast<std::size_t>(candidate - candidates_.begin()), device, value.bytes, count, slot,
                         slot, earliest});
    }
  };
  for_each_step(graph, placement, [&](std::size_t at) {
    const Step& step = graph.steps[at];
    const auto held_by = [&](ValueId id) {
      const Value& value = graph.values[id];
      return copies_of.find(value.weight == kNone<WeightId> && value.same_as != kNone<ValueId> ? value.same_as : id);
    };
    for (const Use& use : step.uses) {
      const Value& value = graph.values[use.value];
      if (use.kind == Use::Kind::kRead && lowering_.offloaded.contains(value.weight) &&
          graph.tasks[step.task].kind == TaskKind::kCompute) {
        add_copy(use.value, step, slot_of[at]);
      }
      if (const auto held = held_by(use.value); held != copies_of.end() && !(placement.refetch && value.is_attribute)) {
        for (const std::size_t copy : held->second) {
          copies_[copy].last = slot_of[at];
        }
      }
    }
    for (const ValueId made : step.makes) {
      const ValueId base = graph.values[made].base;
      if (const auto held = base == kNone<ValueId> ? copies_of.end() : held_by(base); held != copies_of.end()) {
        copies_of[made] = held->second;
      }
    }
  });

  const DeviceId host = lowering_.devices.host();
  for (const Copy& copy : copies_) {
    Candidate& candidate = candidates_[copy.candidate];
    candidate.reader = candidate.bytes == 0 || candidate.reader == copy.to ? copy.to : kNone<DeviceId>;
    candidate.bytes = std::max<Bytes>(lowering_.devices.allocation(copy.to, graph.weights[candidate.weight].bytes), 1);
    candidate.time += host == kNone<DeviceId> ? 0 : time_of(copy, {host});
    candidate.is_read_on_host = candidate.is_read_on_host || copy.to == host;
    if (std::ranges::count(targets_, copy.to) == 0) {
      targets_.push_back(copy.to);
    }
  }
}

void FetchTimeline::add_groups() {
  // A request that waits between two stages would hold its copies, and each request in flight would need that room.
  const bool stays_in_stage = lowering_.devices.in_flight() > 1;
  std::map<std::uint32_t, std::size_t> first_of_block;
  std::size_t first_of_stage = 0;
  std::size_t copy = 0;
  for (std::size_t slot = 1; slot < slots_.size(); ++slot) {
    first_of_stage = stays_in_stage && slots_[slot].device != slots_[slot - 1].device ? slot : first_of_stage;
    const std::size_t first = first_of_block.try_emplace(slots_[slot].block, slot).first->second;
    std::size_t earliest =
        slots_[slot].may_start ? std::max({first, first_of_stage, slot - std::min(slot, kMostSlotsAhead)}) : slot;
    const std::size_t first_copy = copy;
    for (; copy < copies_.size() && copies_[copy].first == slot; ++copy) {
      earliest = std::max(earliest, copies_[copy].earliest);
      Candidate& candidate = candidates_[copies_[copy].candidate];
      candidate.is_awaited = candidate.is_awaited || earliest == slot;
    }
    if (copy > first_copy) {
      groups_.push_back({slot, earliest, first_copy, copy});
    }
  }
}

void FetchTimeline::add_needs(const Placement& placement, const std::vector<std::size_t>& slot_of) {
  const TaskGraph& main = lowering_.graph;
  const Devices& devices = lowering_.devices;
  room_ = devices.capacities();
  for (const DeviceId device : targets_) {
    need_[device].resize(slots_.size());
  }
  const auto add = [&](const TaskGraph& graph) {
    MemoryTracker tracker(graph, devices, placement.order, {.lockstep = true});
    for (const WeightId id : graph.weights.ids()) {
      if (!lowering_.offloaded.contains(id) && placement.home[id] != kNone<DeviceId>) {
        tracker.place_weight(id, placement.home[id]);
      }
    }
    for (const TaskId top : placement.order) {
      for (std::size_t at = graph.tasks[top].first_step; at < graph.tasks[top].last_step; ++at) {
        std::vector<Bytes> before;
        for (const DeviceId device : targets_) {
          tracker.reset_most_live(device);
          before.push_back(tracker.totals(device).live);
        }
        tracker.run_one(at, placement.device);
        // Another example has other steps, so each of its steps counts for all the slots of its top-level task.
        const Task& own = main.tasks[top];
        if (&graph != &main && own.first_step == own.last_step) {
          continue;
        }
        const std::size_t first = slot_of[&graph == &main ? at : own.first_step];
        const std::size_t last = slot_of[&graph == &main ? at : own.last_step - 1];
        for (std::size_t target = 0; target < targets_.size(); ++target) {
          const Bytes need = std::max(before[target], tracker.totals(targets_[target]).most_live);
          for (std::size_t slot = first; slot <= last; ++slot) {
            need_[targets_[target]][slot] = std::max(need_[targets_[target]][slot], need);
          }
        }
      }
    }
    for (const DeviceId device : devices.ids()) {
      const MemoryTracker::Totals& totals = tracker.totals(device);
      const Bytes beside = totals.peak() - (need_[device].empty() ? 0 : totals.most_live);
      room_[device] = std::min(room_[device], devices.capacity(device) - beside);
    }
  };
  add(main);
  for (const TaskGraph& other : lowering_.others) {
    add(other);
  }
}

}  // namespace cleave
