#include "partition/stream/stream.h"

#include <algorithm>

#include "cost/bounds/bounds.h"
#include "cost/bounds/streaming.h"
#include "cost/evaluate.h"
#include "cost/staging.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kHomeSteps = 60'000'000;
constexpr std::size_t kMostTasksToAnneal = 50'000;
constexpr std::size_t kMostWaitsMoved = 4;
constexpr int kMostFittingRounds = 12;
/// The `doubt` of `choose_homes`, for costs that were measured or given, and for nominal ones.
constexpr double kLittleDoubt = 0.02;
constexpr double kMuchDoubt = 0.15;

/// The weights that may be offloaded, and that some operator reads.
Offloaded offloadable(const TaskGraph& graph) {
  Offloaded weights;
  for (const Step& step : graph.steps) {
    for (const Use& use : step.uses) {
      const WeightId id = graph.values[use.value].weight;
      if (id != kNone<WeightId> && use.kind == Use::Kind::kRead && graph.weights[id].can_be_offloaded() &&
          graph.tasks[step.task].kind == TaskKind::kCompute) {
        weights.insert(id);
      }
    }
  }
  return weights;
}

/// Whether the copy of some weight would serve several operators, or several trips of a loop.
bool reads_a_weight_again(const Lowering& lowering) {
  std::set<ValueId> seen;
  return std::ranges::any_of(lowering.graph.steps, [&](const Step& step) {
    return std::ranges::any_of(step.uses, [&](const Use& use) {
      const Value& value = lowering.graph.values[use.value];
      return use.kind == Use::Kind::kRead && value.is_attribute && lowering.offloaded.contains(value.weight) &&
             !seen.insert(use.value).second;
    });
  });
}

/// The objective's value, with the waits as part of their readers' times. Stages that stream count as not overlapping.
Seconds value_with_waits(const Lowering& lowering, const Placement& placement) {
  Problem problem = placement.offloaded.empty() ? lowering.problem : without_overlap(lowering.problem);
  for (const auto& [reader, fetch] : placement.fetches) {
    problem.times[problem.devices[placement.device[reader]].column][lowering.node_of[reader]] += fetch.wait;
  }
  return value_of(problem, lowering.lower(placement));
}

/// Gives a placement the homes that `choose` finds, and their fetches. The timeline knows nothing of allocators'
/// segments, so it is given less room until the exact memory fits. Returns what each device then has to spare.
template <class Choose>
DeviceBytes fit_fetches(const Lowering& lowering, const Costs& costs, Placement& placement, const Choose& choose) {
  const Devices& devices = lowering.devices;
  FetchTimeline timeline(lowering, placement, costs);
  DeviceBytes spare;
  for (int round = 0; round < kMostFittingRounds; ++round) {
    const FetchTimeline::Homes homes = choose(timeline);
    const bool may_fit = timeline.fits(homes);
    timeline.apply(homes, placement);
    spare = devices.capacities();
    const auto measure = [&](const TaskGraph& graph) {
      const DeviceBytes peak = peaks(graph, devices, placement);
      for (const DeviceId id : devices.ids()) {
        spare[id] = std::min(spare[id], devices.capacity(id) - peak[id]);
      }
    };
    measure(lowering.graph);
    std::ranges::for_each(lowering.others, measure);
    if (!may_fit || std::ranges::min(spare) >= 0) {
      break;
    }
    for (const DeviceId id : devices.ids()) {
      timeline.withhold(id, std::max<Bytes>(-spare[id], 0) << (round / 2));
    }
  }
  return spare;
}

class Streamer {
 public:
  Streamer(const Lowering& whole, const StrategyOptions& options, Offloaded weights, bool may_compute_on_host)
      : lowering_(whole.graph, whole.devices, options.model, whole.others, std::move(weights)),
        costs_(options.model.costs),
        may_compute_on_host_(may_compute_on_host) {
    const DeviceSet targets = streaming_targets(lowering_);
    for (Problem::Node& node : lowering_.problem.nodes) {
      if (!may_compute_on_host && (node.allowed & targets).any()) {
        node.allowed &= targets;
      }
    }
    const bool knows_costs = !(costs_.links.empty() && costs_.measured_links.empty()) &&
                             std::ranges::all_of(whole.devices.ids(), [&](DeviceId id) {
                               return !targets[index(id)] || costs_.knows(whole.devices, id);
                             });
    doubt_ = knows_costs ? kLittleDoubt : kMuchDoubt;
  }

  /// The best plan that fits. `must_offload` rules out those that need no fetch.
  std::optional<Placed> run(bool must_offload) {
    std::vector<Placed> found;
    const std::vector<bool> ways = reads_a_weight_again(lowering_) ? std::vector{false, true} : std::vector{false};
    for (const NodeLabels& labels : streaming_labels(lowering_, costs_, may_compute_on_host_)) {
      const std::vector<NodeId> program_order(labels.ids().begin(), labels.ids().end());
      for (const bool refetch : ways) {
        std::optional<Placed> placed = complete(stages_for(lowering_.problem, labels), refetch, 0);
        placed = placed ? placed : complete(stages_along(program_order, labels), refetch, 0);
        if (placed && !(must_offload && placed->placement.offloaded.empty())) {
          found.push_back(*std::move(placed));
        }
      }
    }
    if (found.empty()) {
      return std::nullopt;
    }
    std::ranges::stable_sort(found, {}, &Placed::value);
    if (lowering_.graph.tasks.size() > kMostTasksToAnneal) {
      return std::move(found.front());
    }
    if (may_compute_on_host_) {
      move_waits_to_host(found.front(), must_offload);
    }
    std::optional<Placed> best;
    const std::size_t count = found.size() > 1 && found[1].value < 1.1 * found[0].value ? 2 : 1;
    for (const Placed& start : std::span(found).first(count)) {
      const Placed own =
          complete(lowering_.lower(start.placement), start.placement.refetch, kHomeSteps / count).value_or(start);
      best = best && best->value <= own.value ? best : own;
    }
    return best;
  }

  [[nodiscard]] Seconds bound(Seconds known) const { return streaming_bound(lowering_, costs_, known); }

  /// Says by how much the nearest plan missed.
  [[noreturn]] void fail_to_fit() const {
    const Devices& devices = lowering_.devices;
    if (short_device_ == kNone<DeviceId>) {
      fail_to_place("no plan that streams keeps to one stage on each device\n  leave one_stage_each out");
    }
    const Bytes capacity = devices.capacity(short_device_);
    const Bytes extra =
        devices.memory_for(short_device_, capacity + shortage_) - devices[short_device_].memory.value_or(0);
    const std::string growth = fmt::format("give it {} more ({} bytes)", format_bytes(extra), extra);
    if (short_device_ == devices.host()) {
      fail_to_place("the weights that are offloaded do not fit the host: it would need {}, and has {}\n  {}{}",
                    format_bytes(capacity + shortage_), format_bytes(capacity), growth,
                    std::ranges::any_of(lowering_.graph.weights, &Weight::is_mapped)
                        ? ""
                        : ", or give the model as the path of its file, in which weights can stay");
    }
    const IdVector<TaskId, TaskMemory> needs = memory_alone(lowering_.graph);
    const TaskId largest = std::ranges::max(needs.ids(), {}, [&](TaskId id) {
      const Task& task = lowering_.graph.tasks[id];
      return task.kind == TaskKind::kCompute && task.allows(short_device_, devices.caller()) ? needs[id].total() : -1;
    });
    fail_to_place(
        "even with its weights streamed, {} would need {}, and has {}\n  the largest node, {}, needs {}\n  {}{}",
        devices[short_device_].name, format_bytes(capacity + shortage_), format_bytes(capacity),
        lowering_.graph.tasks[largest].name, format_bytes(needs[largest].total()), growth,
        may_compute_on_host_ ? "" : ", or set overflow to auto, which lets the host compute");
  }

  [[nodiscard]] bool lacks_room_on_host() const { return short_device_ == lowering_.devices.host(); }

 private:
  /// The cuts guess at one overlap for all nodes. So this tries the nodes that do wait longest on the host, one by one.
  void move_waits_to_host(Placed& placed, bool must_offload) {
    std::vector<std::pair<Seconds, NodeId>> waits;
    for (const auto& [reader, fetch] : placed.placement.fetches) {
      if (fetch.wait > 0) {
        waits.emplace_back(fetch.wait, lowering_.node_of[reader]);
      }
    }
    std::ranges::sort(waits, std::greater{});
    waits.resize(std::min(waits.size(), kMostWaitsMoved));
    for (const auto& [wait, node] : waits) {
      NodeLabels labels = lowering_.lower(placed.placement).labels();
      const GroupId group = lowering_.problem.nodes[node].group;
      for (const NodeId each : group == kNone<GroupId> ? std::span(&node, 1) : lowering_.problem.groups[group]) {
        labels[each] = lowering_.devices.host();
      }
      std::optional<Placed> moved = complete(stages_for(lowering_.problem, labels), placed.placement.refetch, 0);
      if (moved && is_better(moved->value, placed.value) && !(must_offload && moved->placement.offloaded.empty())) {
        placed = *std::move(moved);
      }
    }
  }

  /// A solution with its homes and fetches, if it fits.
  std::optional<Placed> complete(const Solution& solution, bool refetch, std::size_t steps) {
    if (!obeys_rules(lowering_.problem, solution)) {
      return std::nullopt;
    }
    Placement placement = lowering_.raise(solution);
    placement.refetch = refetch;
    const DeviceBytes spare = fit_fetches(lowering_, costs_, placement, [&](FetchTimeline& timeline) {
      return choose_homes(lowering_, timeline, std::exchange(steps, steps / 2), doubt_);
    });
    if (const auto least = std::ranges::min_element(spare); *least < 0) {
      if (-*least < shortage_) {
        shortage_ = -*least;
        short_device_ = static_cast<DeviceId>(least - spare.begin());
      }
      return std::nullopt;
    }
    placement.reason = IdVector<TaskId, Reason>(lowering_.graph.tasks.size(), Reason::kQuicker);
    const Seconds value = value_with_waits(lowering_, placement);
    return Placed{std::move(placement), value};
  }

  Lowering lowering_;
  const Costs& costs_;
  bool may_compute_on_host_;
  double doubt_ = 0;
  Bytes shortage_ = kUnlimited;
  DeviceId short_device_ = kNone<DeviceId>;
};

/// Whether a placement gives the host an operator with weights that another device may run.
bool overflows(const Lowering& lowering, const Offloaded& weights, const Placement& placement) {
  const DeviceSet targets = streaming_targets(lowering);
  return std::ranges::any_of(weights, [&](WeightId id) {
    const NodeId user = lowering.operator_node(lowering.graph.weights[id].first_user);
    return placement.home[id] == lowering.devices.host() && user != kNone<NodeId> &&
           (lowering.problem.nodes[user].allowed & targets).any();
  });
}

}  // namespace

std::string_view objection_to_offloading(const Devices& devices, const PlanOptions& keys) {
  if (devices.host() == kNone<DeviceId>) {
    return "needs the host\n  list cpu as the last device, without cores";
  }
  if (keys.strategy != "auto") {
    return "is planned only by auto\n  use that strategy";
  }
  if (std::ranges::any_of(devices.ids(), [&](DeviceId id) { return devices[id].rank > 0; })) {
    return "works within one process\n  plan on one rank";
  }
  if (keys.saturate_host || keys.memory_model != "peak" || keys.time_model != "stages") {
    return "has no place in torch.fx's models\n  leave saturate_host, memory_model and time_model out";
  }
  return "";
}

Placed place_with_offloading(const Lowering& lowering, const StrategyOptions& options) {
  const TaskGraph& graph = lowering.graph;
  Offloaded weights =
      objection_to_offloading(lowering.devices, options.keys).empty() ? offloadable(graph) : Offloaded();
  const bool has_given_homes =
      std::ranges::any_of(weights, [&](WeightId id) { return graph.weights[id].offload != Offload::kIfBest; });
  if (options.overflow == Overflow::kCompute) {
    std::erase_if(weights, [&](WeightId id) { return graph.weights[id].offload == Offload::kIfBest; });
  }
  if (weights.empty()) {
    return place_automatically(lowering, options);
  }

  std::optional<Placed> computed;
  std::exception_ptr refusal;
  try {
    computed = has_given_homes ? std::nullopt : std::optional(place_automatically(lowering, options));
  } catch (const NoPlacement&) {
    refusal = std::current_exception();
  }
  if (computed && !overflows(lowering, weights, computed->placement)) {
    return *std::move(computed);
  }
  const bool may_compute = options.overflow != Overflow::kStream;
  Streamer streamer(lowering, options, std::move(weights), may_compute);
  std::optional<Placed> streamed = streamer.run(/*must_offload=*/computed && may_compute);
  if (!streamed && !(computed && may_compute)) {
    const bool has_files = std::ranges::any_of(graph.weights, &Weight::is_mapped);
    if (refusal && may_compute && !(has_files && streamer.lacks_room_on_host())) {
      std::rethrow_exception(refusal);
    }
    streamer.fail_to_fit();
  }
  const Seconds other_bound = computed && may_compute ? computed->lower_bound : kForever;
  const bool streams = streamed && !(computed && may_compute && computed->value <= streamed->value);
  Placed best = streams ? *std::move(streamed) : *std::move(computed);
  const Seconds known = std::min(best.value, other_bound);
  best.lower_bound = std::min(known, streamer.bound(known));
  return best;
}

Placed schedule_fetches(const TaskGraph& graph, std::span<const TaskGraph> others, const Devices& devices,
                        const CostModel& model, Placement placement) {
  const Lowering lowering(graph, devices, model, others, placement.offloaded);
  FetchTimeline::Homes homes;
  for (const WeightId id : placement.offloaded) {
    homes.push_back({placement.home[id], placement.in_file.contains(id)});
  }
  fit_fetches(lowering, model.costs, placement, [&](FetchTimeline& /*timeline*/) { return homes; });
  const Seconds value = value_with_waits(lowering, placement);
  return {std::move(placement), value};
}

Seconds offloading_bound(const TaskGraph& graph, const Devices& devices, const CostModel& model, Seconds known) {
  const Lowering lowering(graph, devices, model, {}, offloadable(graph));
  // The stages of a plan that offloads nothing may overlap, which the streaming bound does not allow for.
  const Seconds other =
      lowering.problem.is_serial() ? known : std::min(known, quick_bound(Lowering(graph, devices, model).problem));
  return std::min(other, streaming_bound(lowering, model.costs, other));
}

}  // namespace cleave
