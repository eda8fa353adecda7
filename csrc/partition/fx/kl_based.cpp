#include <algorithm>

#include "cost/evaluate.h"
#include "cost/memory_estimate.h"
#include "cost/staging.h"
#include "partition/fx/fx.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::ptrdiff_t kSwappingSteps = 6'000'000;
constexpr std::size_t kAnnealingStepsAfterSwapping = 60'000;

class KernighanLin {
 public:
  KernighanLin(const Problem& problem, const DeviceBytes& room, Solution start, DeviceId overflow)
      : problem_(problem),
        room_(room),
        overflow_(overflow),
        solution_(std::move(start)),
        cost_(dataflow_latency(problem, solution_)),
        estimates_(room.size(), MemoryEstimate(problem)),
        taken_(problem.nodes.size(), false) {
    for (const NodeId node : problem.nodes.ids()) {
      estimates_[solution_.device_of(node)].add(node);
    }
  }

  Solution run() && {
    while (steps_left_ > 0 && (move_best() || change_devices() || swap_best())) {
      check_interrupt();
    }
    return std::move(solution_);
  }

 private:
  using Moves = std::vector<std::pair<NodeId, StageId>>;

  /// Tries moving each node to an adjacent stage, with the nodes that must follow it, and makes the best such move.
  bool move_best() {
    const Rows<StageId, StageId> targets = neighbours();
    for (const NodeId node : problem_.nodes.ids()) {
      for (const StageId to : targets[solution_.stage[node]]) {
        if (steps_left_ > 0) {
          consider(with_overtaken(node, to));
        }
      }
    }
    return take_best();
  }

  /// Tries moving or swapping single nodes. Only one at the start or the end of its stage can leave without others.
  bool swap_best() {
    std::vector<NodeId> loose;
    for (const NodeId node : problem_.nodes.ids()) {
      const auto is_inside = [&](NodeId other) { return solution_.stage[other] == solution_.stage[node]; };
      if (std::ranges::none_of(problem_.before[node], is_inside) ||
          std::ranges::none_of(problem_.after[node], is_inside)) {
        loose.push_back(node);
      }
    }
    for (const NodeId node : loose) {
      for (const StageId to : solution_.device.ids()) {
        if (to != solution_.stage[node] && steps_left_ > 0) {
          consider({{node, to}});
        }
      }
      for (auto other = loose.begin(); *other < node && steps_left_ > 0; ++other, --steps_left_) {
        if (solution_.stage[*other] != solution_.stage[node]) {
          consider({{node, solution_.stage[*other]}, {*other, solution_.stage[node]}});
        }
      }
    }
    return take_best();
  }

  /// Tries moving each whole stage to another device, alone or in exchange for a stage there.
  bool change_devices() {
    const Rows<StageId, NodeId> members = members_of(solution_);
    const std::size_t count = members.size();
    for (const DeviceId device : estimates_.ids()) {  // Empty stages, which `consider` drops again.
      solution_.device.add(device);
    }
    const auto send = [&](Moves& moves, StageId stage, StageId to) {
      for (const NodeId node : members[stage]) {
        moves.emplace_back(node, to);
      }
    };
    for (std::size_t pair = 0; pair < count * solution_.device.size() && steps_left_ > 0; ++pair, --steps_left_) {
      const auto stage = static_cast<StageId>(pair / solution_.device.size());
      const auto other = static_cast<StageId>(pair % solution_.device.size());
      if (other > stage && solution_.device[other] != solution_.device[stage]) {
        Moves moves;
        send(moves, stage, other);
        if (index(other) < count) {
          send(moves, other, stage);
        }
        consider(moves);
      }
    }
    while (solution_.device.size() > count) {
      solution_.device.remove_last();
    }
    return take_best();
  }

  [[nodiscard]] Rows<StageId, StageId> neighbours() const {
    Rows<StageId, StageId> result(solution_.device.size(), [&](const auto& add) {
      for (const NodeId node : problem_.nodes.ids()) {
        for (const NodeId earlier : problem_.before[node]) {
          if (solution_.stage[earlier] != solution_.stage[node]) {
            add(solution_.stage[earlier], solution_.stage[node]);
            add(solution_.stage[node], solution_.stage[earlier]);
          }
        }
      }
    });
    result.sort_unique();
    return result;
  }

  /// Moves `first` to `to`, with the nodes of its stage that it would overtake. Empty if they clearly cannot fit there.
  Moves with_overtaken(NodeId first, StageId to) {
    const StageId from = solution_.stage[first];
    const DeviceId device = solution_.device[to];
    const Bytes free = solution_.device[from] == device ? kUnlimited : room_[device] - estimates_[device].bytes();
    Moves moves{{first, to}};
    Bytes size = 0;
    for (std::size_t at = 0; at < moves.size() && size / 2 <= free; ++at, steps_left_ -= 2) {
      size += problem_.nodes[moves[at].first].load.size;
      for (const NodeId next : (to > from ? problem_.after : problem_.before)[moves[at].first]) {
        if (solution_.stage[next] == from && !taken_[next]) {
          taken_[next] = true;
          moves.emplace_back(next, to);
        }
      }
    }
    for (const auto& move : moves) {
      taken_[move.first] = false;
    }
    return size / 2 <= free ? moves : Moves();
  }

  void consider(const Moves& moves) {
    const auto may_go = [&](const std::pair<NodeId, StageId>& move) {
      const DeviceId device = solution_.device[move.second];
      return device == solution_.device_of(move.first) || (problem_.allows(move.first, device) && device != overflow_ &&
                                                           problem_.nodes[move.first].group == kNone<GroupId>);
    };
    if (moves.empty() || !std::ranges::all_of(moves, may_go)) {
      return;
    }
    steps_left_ -= static_cast<std::ptrdiff_t>(40 + (2 * problem_.nodes.size()) + problem_.before.total());
    Solution trial = solution_;
    for (const auto& move : moves) {
      trial.stage[move.first] = move.second;
    }
    std::optional<Solution> ordered = in_running_order(problem_, std::move(trial));
    if (const Seconds cost = ordered ? dataflow_latency(problem_, *ordered) : kForever;
        ordered && is_better(cost, cost_) && fits(memory_of(problem_, *ordered, &Problem::Node::load), room_)) {
      cost_ = cost;
      best_ = std::move(ordered);
    }
  }

  bool take_best() {
    if (!best_) {
      return false;
    }
    for (const NodeId node : problem_.nodes.ids()) {
      if (solution_.device_of(node) != best_->device_of(node)) {
        estimates_[solution_.device_of(node)].remove(node);
        estimates_[best_->device_of(node)].add(node);
      }
    }
    solution_ = *std::move(best_);
    best_.reset();
    return true;
  }

  const Problem& problem_;
  const DeviceBytes& room_;
  DeviceId overflow_;
  Solution solution_;
  Seconds cost_;  ///< Of `best_`, or else of `solution_`.
  std::optional<Solution> best_;
  IdVector<DeviceId, MemoryEstimate> estimates_;
  IdVector<NodeId, bool> taken_;
  std::ptrdiff_t steps_left_ = kSwappingSteps;
};

}  // namespace

Solution kernighan_lin(const Problem& problem, const DeviceBytes& room, Solution solution, DeviceId overflow) {
  return KernighanLin(problem, room, std::move(solution), overflow).run();
}

Placement place_by_kernighan_lin(const Lowering& lowering, const StrategyOptions& /*options*/) {
  return run_fx_strategy(lowering, "kl_based", [](const FxJob& job) -> std::optional<Solution> {
    std::optional<Solution> start = partition_by_size(job);
    if (!start) {
      return start;
    }
    Solution moved = kernighan_lin(job.problem, job.room, *std::move(start), job.overflow);
    return anneal_dataflow(job.problem, job.room, std::move(moved), job.overflow, kAnnealingStepsAfterSwapping);
  });
}

}  // namespace cleave
