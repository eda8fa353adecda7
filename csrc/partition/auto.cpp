#include <algorithm>

#include "cost/bounds/bounds.h"
#include "cost/evaluate.h"
#include "partition/fx/fx.h"
#include "partition/move_units.h"
#include "partition/search/solve.h"
#include "partition/search/starts.h"
#include "partition/strategy.h"
#include "support/fail.h"

namespace cleave {
namespace {

/// On a larger graph, the other strategies are not run to provide starting points for the search.
constexpr std::size_t kMostTasksForStarts = 50'000;
constexpr double kSureShare = 0.9;
constexpr std::size_t kDataflowSteps = 20'000'000;

TrueMemory true_memory_of(const Lowering& lowering) {
  return {[&](const Solution& solution) { return lowering.true_memory(solution); }, lowering.true_memory_steps()};
}

std::optional<Placement> greedy_placement(const Lowering& lowering) {
  std::optional<Placement> placement = place_greedily(lowering.graph, lowering.devices);
  const bool is_barred = placement && lowering.problem.limits_stages() &&
                         !keeps_to_one_stage(lowering.problem, lowering.lower(*placement));
  return is_barred ? std::nullopt : placement;
}

class Auto {
 public:
  Auto(const Lowering& lowering, const StrategyOptions& options)
      : lowering_(lowering), graph_(lowering.graph), devices_(lowering.devices), options_(options) {}

  Placed run() {
    if (!is_large()) {
      greedy_ = greedy_placement(lowering_);
      units_ = modules_and_regions(lowering_);
      gather_starts();
    }
    Solved solved = is_overflow_special() ? solve_with_least_overflow() : search(lowering_.problem);
    if (!solved.solution && is_large() && (solved.lower_bound < kForever || is_overflow_special())) {
      greedy_ = greedy_placement(lowering_);
    }
    if (!solved.solution && !greedy_ && options_.is_trial) {
      fail_to_place("no placement fits");
    }
    if (!solved.solution && !greedy_) {
      fail_to_fit(
          lowering_, [&](const Devices& larger) { return fits_at_first_sight(larger); },
          solved.lower_bound == kForever);
    }
    Placement placement = solved.solution ? lowering_.raise(*solved.solution) : *std::move(greedy_);
    const Solution solution = lowering_.lower(placement);
    const Seconds value = value_of(lowering_.problem, solution);
    const bool by_time = options_.model.objective == Objective::kThroughput || knows_all_costs();
    placement.reason = IdVector<TaskId, Reason>(graph_.tasks.size(), by_time ? Reason::kQuicker : Reason::kNoRoom);
    // The greedy strategy can find a placement that the Problem cannot express. If it beats the bound, report none.
    return {std::move(placement), value, is_better(value, solved.lower_bound) ? 0 : std::min(solved.lower_bound, value),
            reasons_against_earlier_devices(lowering_, solution)};
  }

 private:
  [[nodiscard]] bool is_large() const { return graph_.tasks.size() > kMostTasksForStarts; }

  [[nodiscard]] bool knows_all_costs() const {
    bool all = true;
    for (const DeviceId id : devices_.offered()) {
      all = all && options_.model.costs.knows(devices_, id);
    }
    return all;
  }

  [[nodiscard]] bool is_overflow_special() const {
    return devices_.overflow() != kNone<DeviceId> && !knows_all_costs();
  }

  void gather_starts() {
    if (greedy_) {
      starts_.push_back(lowering_.lower(*greedy_));
    }
    const auto add = [&](const auto& strategy) {
      try {
        starts_.push_back(lowering_.lower(strategy()));
      } catch (const NoPlacement&) {  // NOLINT(bugprone-empty-catch): a strategy that refuses gives no start.
      }
    };
    for (const auto strategy : {place_by_size, place_by_kernighan_lin, place_cost_aware, place_sparse_nn}) {
      add([&] { return strategy(lowering_, options_); });
    }
    for (const DeviceId id : devices_.offered()) {
      starts_.push_back(lowering_.lower(all_on(graph_, devices_, id)));
    }
  }

  Solved search(const Problem& problem) {
    const TrueMemory memory = true_memory_of(lowering_);
    const SolveOptions options{starts_, memory, units_, options_.model.costs.are_profiled};
    Solved solved = solve(problem, options);
    if (solved.solution && problem.time_model == TimeModel::kDataflow && problem.objective == Objective::kLatency) {
      // The search picks moves by the stages model and only scores by the dataflow model, so polish for the latter.
      const DeviceBytes room = problem.capacities();
      Solution polished = anneal_dataflow(problem, room, kernighan_lin(problem, room, *solved.solution),
                                          kNone<DeviceId>, kDataflowSteps);
      const Seconds value = value_of(problem, polished);
      if (is_better(value, solved.value) && obeys_rules(problem, polished) &&
          fits(lowering_.true_memory(polished), room)) {
        solved = {std::move(polished), value, solved.lower_bound};
      }
    }
    if (solved.solution) {
      solved.solution = even_out(problem, *std::move(solved.solution), memory.of);
      solved.value = value_of(problem, *solved.solution);
    }
    return solved;
  }

  /// Searches with the overflow device barred, and if that fails, with it. If some nodes can run nowhere else, even the
  /// first search allows it for the nodes without weights that the greedy strategy put there.
  Solved solve_with_least_overflow() {
    const DeviceId overflow = devices_.overflow();
    const auto is_confined = [&](const Problem::Node& node) {
      return node.allowed == DeviceSet().set(index(overflow));
    };
    const bool any_confined = std::ranges::any_of(lowering_.problem.nodes, is_confined);
    const std::optional<Solution> greedy = greedy_ ? std::optional(lowering_.lower(*greedy_)) : std::nullopt;
    const auto was_there = [&](NodeId node) { return !greedy || greedy->device_of(node) == overflow; };
    Solved solved = search_without_overflow(
        [&](NodeId node) { return any_confined && was_there(node) && lowering_.problem.nodes[node].least.size == 0; });
    if (solved.solution) {
      if (any_confined) {  // The search's bound holds only with nodes barred.
        solved.lower_bound = std::max(quick_bound(lowering_.problem), thorough_bound(lowering_.problem, solved.value));
      }
      return solved;
    }
    if (is_large()) {
      const NodeId first = first_past_the_room();
      solved = search_without_overflow([&](NodeId node) { return node >= first; });
      solved.lower_bound = quick_bound(lowering_.problem);
      return solved;
    }
    solved = search(lowering_.problem);
    if (solved.solution && greedy && leaves_devices_idle(*solved.solution, *greedy)) {
      if (Solved filled = search_without_overflow(was_there); filled.solution) {
        return {std::move(filled.solution), filled.value, solved.lower_bound};
      }
    }
    return solved;
  }

  /// Whether `quickest` gives the devices less than half the weights that `filled` does. That happens to a small model
  /// for the nominal cost of calls and transfers alone, which is too rough a guess to leave a device idle on. A model
  /// that reads little of its weights, as one of tables does, gains nothing from filling the devices.
  [[nodiscard]] bool leaves_devices_idle(const Solution& quickest, const Solution& filled) const {
    const Problem& problem = lowering_.problem;
    Bytes weights = 0;
    Bytes on_devices = 0;
    Bytes possible = 0;
    for (const NodeId node : problem.nodes.ids()) {
      const Bytes size = problem.nodes[node].least.size;
      weights += size;
      on_devices += quickest.device_of(node) == devices_.overflow() ? 0 : size;
      possible += filled.device_of(node) == devices_.overflow() ? 0 : size;
    }
    Bytes moved = 0;
    for (const Step& step : graph_.steps) {
      moved += bytes_moved(graph_, step);
    }
    return 2 * on_devices < possible && 2 * moved >= weights;
  }

  /// On a graph too large for the greedy strategy, estimates the first node that would go to the overflow device.
  [[nodiscard]] NodeId first_past_the_room() const {
    const Problem& problem = lowering_.problem;
    const Bytes working =
        std::ranges::max(problem.nodes, {}, [](const auto& node) { return node.load.working; }).load.working;
    double room = 0;
    for (const DeviceId id : devices_.offered()) {
      room += id == devices_.overflow() ? 0 : kSureShare * static_cast<double>(devices_.capacity(id) - working);
    }
    for (const NodeId node : problem.nodes.ids()) {
      room -= static_cast<double>(problem.nodes[node].load.size);
      if (room < 0) {
        return node;
      }
    }
    return NodeId{};
  }

  template <class MayOverflow>
  Solved search_without_overflow(const MayOverflow& may_overflow) {
    Problem problem = lowering_.problem;
    const std::size_t overflow = index(devices_.overflow());
    for (const NodeId id : problem.nodes.ids()) {
      const Problem::Node& node = problem.nodes[id];
      const NodeId judged = node.group == kNone<GroupId> ? id : problem.groups[node.group].front();
      if (node.allowed[overflow] && node.allowed.count() > 1 && lowering_.has_operators(id) && !may_overflow(judged)) {
        problem.nodes[id].allowed.reset(overflow);
      }
    }
    return search(problem);
  }

  /// Whether a quick strategy finds a placement on `devices`, in which case `run` is sure to succeed with them.
  [[nodiscard]] bool fits_at_first_sight(const Devices& devices) const {
    if (is_large() && !options_.model.one_stage_each) {
      return place_greedily(graph_, devices).has_value();
    }
    const Lowering lowering(graph_, devices, options_.model, lowering_.others);
    const auto is_within = [&](const Solution& each) {
      return fits(lowering.true_memory(each), lowering.problem.capacities());
    };
    if (const std::optional<Placement> greedy = greedy_placement(lowering);
        greedy && is_within(lowering.lower(*greedy))) {
      return true;
    }
    if (std::ranges::any_of(nearly_fitting(lowering.problem, true_memory_of(lowering), 1), is_within)) {
      return true;
    }
    if (devices.memory_model() == MemoryModel::kPeak || options_.model.one_stage_each) {
      return false;
    }
    try {  // The greedy strategy packs by peak memory, so try one that packs by the additive model.
      place_by_size(lowering, options_);
      return true;
    } catch (const NoPlacement&) {
      return false;
    }
  }

  const Lowering& lowering_;
  const TaskGraph& graph_;
  const Devices& devices_;
  const StrategyOptions& options_;
  std::optional<Placement> greedy_;
  std::vector<Solution> starts_;
  MoveUnits units_;
};

}  // namespace

Placed place_automatically(const Lowering& lowering, const StrategyOptions& options) {
  return Auto(lowering, options).run();
}

}  // namespace cleave
