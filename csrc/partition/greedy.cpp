#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>

#include "cost/memory.h"
#include "cost/time.h"
#include "partition/strategy.h"
#include "partition/units.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// A transfer's latency, as the bytes that would cross in that time.
constexpr Bytes kBytesPerTransfer = 128 << 10;

/// For each place in the top-level order, what a cut just before it would send.
std::vector<Bytes> cut_costs(const TaskGraph& graph) {
  IdVector<TaskId, std::size_t> position(graph.tasks.size());
  for (std::size_t i = 0; i < graph.top_level.size(); ++i) {
    for (const TaskId id : graph.subtree(graph.top_level[i])) {
      position[id] = i;
    }
  }
  IdVector<ValueId, std::size_t> last_read(graph.values.size());
  for (const Step& step : graph.steps) {
    for (const Use& use : step.uses) {
      if (use.kind == Use::Kind::kRead) {
        last_read[use.value] = position[step.task];
      }
    }
  }
  std::vector<Bytes> costs(graph.top_level.size() + 1);
  for (const ValueId id : graph.values.ids()) {
    const Value& value = graph.values[id];
    if (value.maker != kNone<TaskId> && last_read[id] > position[value.maker]) {
      costs[position[value.maker] + 1] += value.bytes + kBytesPerTransfer;
      costs[last_read[id] + 1] -= value.bytes + kBytesPerTransfer;
    }
  }
  std::partial_sum(costs.begin(), costs.end(), costs.begin());
  return costs;
}

/// For each top-level task, the weights that it or one of its descendants is the first to use.
Rows<TaskId, WeightId> weights_by_first_user(const TaskGraph& graph) {
  return {graph.tasks.size(), [&](const auto& add) {
            for (const WeightId weight : graph.weights.ids()) {
              if (const TaskId user = graph.weights[weight].first_user; user != kNone<TaskId>) {
                add(graph.top_of(user), weight);
              }
            }
          }};
}

/// One pass in program order. At each point, the device that can take the longest stretch of tasks gets that stretch.
class Walk {
 public:
  /// A stretch may end early, at a cheaper cut, by giving up the share `slack` of its weights.
  Walk(const TaskGraph& graph, const Devices& devices, const Units& units, const std::vector<Bytes>& cuts, double slack)
      : graph_(graph),
        devices_(devices),
        units_(units),
        cuts_(cuts),
        slack_(slack),
        tracker_(graph, devices, graph.top_level, {}),
        weights_of_(weights_by_first_user(graph)),
        labels_(graph.tasks.size(), kNone<DeviceId>),
        unit_device_(units.all.size(), kNone<DeviceId>),
        booked_(devices.size()),
        retry_at_(devices.size()),
        weights_before_(1) {
    for (const TaskId task : graph.top_level) {
      Bytes bytes = 0;
      for (const WeightId id : weights_of_[task]) {
        bytes += is_free(graph.tasks[graph.weights[id].first_user], devices) ? graph.weights[id].bytes : 0;
      }
      weights_before_.push_back(weights_before_.back() + bytes);
    }
    for (std::size_t unit = 0; unit < units.all.size(); ++unit) {
      for (const DeviceId id : devices.offered()) {
        if (units.all[unit].allowed == DeviceSet().set(index(id)) && devices.is_offered(DeviceId{1})) {
          book(unit, id);  // It can go nowhere else, so reserve its memory before other units take it.
        }
      }
    }
  }

  /// Assigns the heavy units before the walk, heaviest first, each to the first device with room. A walk in program
  /// order cannot pack a few large embedding tables tightly.
  void pack_heavy_units() {
    std::vector<std::size_t> order(units_.all.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](std::size_t unit) { return units_.all[unit].weights; });
    for (const std::size_t unit : order) {
      const Unit& heavy = units_.all[unit];
      for (const DeviceId id : devices_.offered()) {
        const Bytes room = devices_.capacity(id) - booked_[id].weights;
        if (id != devices_.overflow() && heavy.allowed[index(id)] && unit_device_[unit] == kNone<DeviceId> &&
            heavy.weights > devices_.capacity(id) / 32 &&
            heavy.weights + std::max(heavy.activations, booked_[id].activations) <= room) {
          book(unit, id);
          break;
        }
      }
    }
  }

  std::optional<Placement> finish() && {
    DeviceId previous = kNone<DeviceId>;
    for (std::size_t at = 0; at < graph_.top_level.size();) {
      check_interrupt();
      const Stretch stretch = choose(at, previous);
      if (stretch.end == at || advance(at, stretch.end, stretch.device) < stretch.end) {
        return std::nullopt;
      }
      if (places_anything(at, stretch.end)) {
        previous = stretch.device;
      }
      at = stretch.end;
    }
    return make_placement(graph_, std::move(labels_), graph_.top_level);
  }

 private:
  struct Stretch {
    DeviceId device;
    std::size_t end;
  };

  /// Memory reserved on a device for tasks that belong to its units and have not run yet.
  struct Booking {
    Bytes weights = 0;
    Bytes activations = 0;
    bool used = false;
  };

  /// How often a rejected stretch is tried again. A retry from each of its tasks would take quadratic time.
  static constexpr std::size_t kRetriesInAStretch = 64;

  [[nodiscard]] bool is_booked(std::size_t at, DeviceId device) const {
    const TaskId task = graph_.top_level[at];
    return units_.of[task] != kNoUnit && unit_device_[units_.of[task]] == device;
  }

  Stretch choose(std::size_t at, DeviceId previous) {
    Stretch best{devices_.overflow(), at};
    for (const DeviceId id : devices_.offered()) {
      if (id == devices_.overflow() || (previous == devices_.overflow() && at < retry_at_[id] && !is_booked(at, id))) {
        continue;
      }
      if (const std::size_t end = reach(at, id); !is_worth_a_stage(at, {id, end}, previous)) {
        retry_at_[id] = at + (end - at) / kRetriesInAStretch;
      } else if (end > best.end) {
        best = {id, end};
      }
    }
    if (best.device == devices_.overflow()) {
      return {best.device, best.device == kNone<DeviceId> ? at : at + 1};
    }
    return {best.device, cheapest_cut(at, best.end)};
  }

  /// Rejects stretches with few weights, lest each small operator between two that overflow go to a device and back.
  [[nodiscard]] bool is_worth_a_stage(std::size_t at, Stretch stretch, DeviceId previous) const {
    if (devices_.overflow() == kNone<DeviceId> || previous == kNone<DeviceId> || is_booked(at, stretch.device)) {
      return true;
    }
    const Bytes weights = weights_before_[stretch.end] - weights_before_[at];
    if (stretch.end == graph_.top_level.size() && previous != devices_.overflow()) {
      return true;
    }
    return booked_[stretch.device].used ? weights >= cuts_[at] + cuts_[stretch.end] : weights > 0;
  }

  [[nodiscard]] std::size_t cheapest_cut(std::size_t at, std::size_t end) const {
    if (end == graph_.top_level.size() || is_settled(graph_.top_level[end])) {
      return end;
    }
    const auto spare = static_cast<Bytes>(slack_ * static_cast<double>(weights_before_[end] - weights_before_[at]));
    const std::size_t earliest = weights_before_[end] == weights_before_[at] ? (at + end + 1) / 2 : at + 1;
    std::size_t best = end;
    for (std::size_t cut = end; cut >= earliest && weights_before_[end] - weights_before_[cut] <= spare; --cut) {
      if (cuts_[cut] < cuts_[best] && !is_settled(graph_.top_level[cut])) {
        best = cut;
      }
    }
    return places_anything(at, best) ? best : end;
  }

  /// The position of the first task from `at` on that `device` could not take. The trial is rolled back.
  std::size_t reach(std::size_t at, DeviceId device) {
    const MemoryTracker::Mark mark = tracker_.mark();
    const IdVector<DeviceId, Booking> booked = booked_;
    newly_booked_.clear();
    const std::size_t end = advance(at, graph_.top_level.size(), device);
    tracker_.roll_back(mark);
    booked_ = booked;
    for (const std::size_t unit : newly_booked_) {
      unit_device_[unit] = kNone<DeviceId>;
    }
    return end;
  }

  /// Runs tasks on `device` up to `end`, or up to the first that cannot go there, and says where it stopped.
  std::size_t advance(std::size_t at, std::size_t end, DeviceId device) {
    for (; at < end; ++at) {
      const TaskId task = graph_.top_level[at];
      if (units_.of[task] != kNoUnit) {
        const std::size_t unit = units_.of[task];
        if (unit_device_[unit] == kNone<DeviceId> && units_.all[unit].allowed[index(device)]) {
          book(unit, device);
        } else if (unit_device_[unit] != device) {
          break;
        }
        booked_[device].weights -= weights_before_[at + 1] - weights_before_[at];
        booked_[device].used = true;
      }
      assign(graph_, devices_, task, device, labels_);
      for (const WeightId weight : weights_of_[task]) {
        tracker_.place_weight(weight, labels_[graph_.weights[weight].first_user]);
      }
      tracker_.run(task, labels_);
      if (!fits_everywhere()) {
        break;
      }
    }
    return at;
  }

  void book(std::size_t unit, DeviceId device) {
    unit_device_[unit] = device;
    newly_booked_.push_back(unit);
    booked_[device].weights += units_.all[unit].weights;
    if (units_.all[unit].tasks.size() > 1) {
      booked_[device].activations = std::max(booked_[device].activations, units_.all[unit].activations);
    }
  }

  [[nodiscard]] bool fits_everywhere() const {
    for (const DeviceId id : devices_.ids()) {
      MemoryTracker::Totals totals = tracker_.totals(id);
      totals.weights += booked_[id].weights;
      totals.most_live = std::max(totals.most_live, booked_[id].activations);
      if (totals.peak() > devices_.capacity(id)) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] bool is_settled(TaskId task) const {
    return units_.of[task] != kNoUnit && unit_device_[units_.of[task]] != kNone<DeviceId>;
  }

  [[nodiscard]] bool places_anything(std::size_t at, std::size_t end) const {
    for (; at < end && units_.of[graph_.top_level[at]] == kNoUnit; ++at) {
    }
    return at < end;
  }

  const TaskGraph& graph_;
  const Devices& devices_;
  const Units& units_;
  const std::vector<Bytes>& cuts_;
  double slack_;
  MemoryTracker tracker_;
  Rows<TaskId, WeightId> weights_of_;
  Labels labels_;
  std::vector<DeviceId> unit_device_;
  std::vector<std::size_t> newly_booked_;
  IdVector<DeviceId, Booking> booked_;
  IdVector<DeviceId, std::size_t> retry_at_;
  std::vector<Bytes> weights_before_;
};

/// The bytes of weights that are sent on every call. Such a weight is no better off than one that overflows.
Bytes sent_weights(const TaskGraph& graph, const ExactMemory& used) {
  Bytes bytes = 0;
  for (const Transfer& transfer : used.transfers) {
    bytes += graph.values[transfer.value].weight == kNone<WeightId> ? 0 : graph.values[transfer.value].bytes;
  }
  return bytes;
}

/// The units with tied weights joined, and then those without, if they differ.
std::vector<Units> ways_to_form_units(const TaskGraph& graph, const Devices& devices) {
  const IdVector<TaskId, TaskMemory> needs = memory_alone(graph);
  std::vector<Units> ways;
  ways.push_back(find_units(graph, devices, needs, /*join_tied=*/true));
  if (Units loose = find_units(graph, devices, needs, /*join_tied=*/false); loose.all.size() > ways[0].all.size()) {
    ways.push_back(std::move(loose));
  }
  return ways;
}

}  // namespace

// Tries a fixed set of walks, and keeps the one with the least overflow, then the cheapest transfers.
std::optional<Placement> place_greedily(const TaskGraph& graph, const Devices& devices) {
  std::optional<Placement> best;
  std::pair<Bytes, Seconds> best_score;
  const auto consider = [&](std::optional<Placement> placement) {
    if (!placement) {
      return;
    }
    const ExactMemory used = exact_memory(graph, devices, *placement);
    if (!within_memory(devices, used.memory)) {
      return;
    }
    const DeviceId overflow = devices.overflow();
    const std::pair score{overflow == kNone<DeviceId> ? 0 : used.memory[overflow].weights + sent_weights(graph, used),
                          transfer_time(graph, used.transfers)};
    if (!best || score < best_score) {
      best = std::move(placement);
      best_score = score;
    }
  };

  for (const DeviceId id : devices.offered()) {
    if (id != devices.overflow()) {
      consider(all_on(graph, devices, id));
    }
  }
  if (best) {
    return best;
  }
  const std::vector<Bytes> cuts = cut_costs(graph);
  for (const Units& units : ways_to_form_units(graph, devices)) {
    for (const double slack : std::array{0.0, 0.05, 0.2, 0.5}) {
      consider(Walk(graph, devices, units, cuts, slack).finish());
    }
    if (devices.overflow() == kNone<DeviceId>) {
      Walk packed(graph, devices, units, cuts, 0);
      packed.pack_heavy_units();
      consider(std::move(packed).finish());
    }
  }
  if (!best && devices.overflow() != kNone<DeviceId>) {
    consider(all_on(graph, devices, devices.overflow()));
  }
  return best;
}

}  // namespace cleave
