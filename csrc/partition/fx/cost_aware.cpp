#include <algorithm>
#include <set>

#include "cost/coarsen.h"
#include "cost/edge_traffic.h"
#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/fx/fx.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostPartitions = 300;
constexpr std::size_t kMostTrialsForAMerge = 24;
constexpr std::ptrdiff_t kMergingSteps = 20'000'000;
constexpr std::size_t kAnnealingStepsAfterMerging = 1'000'000;

/// Merges partitions two at a time. Until the last merge, any two of them may end up on different devices, so every
/// edge between them counts.
class Merger {
 public:
  explicit Merger(const FxJob& job) : job_(job), problem_(job.problem) {
    for (const NodeId node : problem_.nodes.ids()) {
      now_.stage.add(now_.device.add(problem_.fastest(node)));
    }
    for (const DeviceId from : problem_.devices.ids()) {
      for (const DeviceId to : problem_.devices.ids()) {
        if (const LinkCost& link_cost = problem_.link_cost(from, to); link_cost.time(1e6) > within_.time(1e6)) {
          within_ = link_cost;
        }
      }
    }
    overflow_ = mapped_overflow(now_);
    cost_ = dataflow_latency(problem_, now_, within_);
  }

  std::optional<Solution> run() && {
    while (merge_best()) {
      check_interrupt();
    }
    return map_to_devices(job_, now_) ? std::optional(std::move(now_)) : std::nullopt;
  }

 private:
  struct Pair {
    Seconds transfer;
    StageId from;
    StageId to;
  };

  [[nodiscard]] Bytes mapped_overflow(Solution solution) const {
    return map_to_devices(job_, solution).value_or(kUnlimited);
  }

  /// The pairs of partitions that an edge joins, the costliest transfer first.
  [[nodiscard]] std::vector<Pair> pairs() const {
    std::vector<Pair> all;
    for (const NodeId node : problem_.nodes.ids()) {
      for (const NodeId earlier : problem_.before[node]) {
        if (now_.stage[earlier] != now_.stage[node]) {
          all.push_back({edge_traffic(problem_, earlier, node).time(within_), now_.stage[earlier], now_.stage[node]});
        }
      }
    }
    std::ranges::sort(all, {}, [](const Pair& each) { return std::tuple(-each.transfer, each.to, each.from); });
    std::set<std::pair<StageId, StageId>> seen;
    std::erase_if(all, [&](const Pair& each) { return !seen.emplace(each.from, each.to).second; });
    return all;
  }

  /// Makes the best merge, if any. One saves about its pair's transfer at most, so pairs that cannot win are not tried.
  bool merge_best() {
    std::optional<Solution> best;
    Seconds best_cost = cost_ * (1 + 1e-12);
    Bytes best_overflow = overflow_;
    std::size_t trials = 0;
    for (const Pair& pair : pairs()) {
      steps_left_ -= static_cast<std::ptrdiff_t>(problem_.nodes.size() + problem_.before.total());
      if (steps_left_ < 0) {
        break;
      }
      if (best && (cost_ - pair.transfer >= best_cost * (1 - 1e-12) || ++trials > kMostTrialsForAMerge)) {
        break;
      }
      std::optional<Solution> trial = merged(pair);
      const Seconds cost = trial ? dataflow_latency(problem_, *trial, within_) : kForever;
      if (trial && (best ? is_better(cost, best_cost) : cost <= best_cost)) {
        if (const Bytes overflow = mapped_overflow(*trial); overflow <= overflow_) {
          best = std::move(trial);
          best_cost = cost;
          best_overflow = overflow;
        }
      }
    }
    if (!best) {
      return false;
    }
    now_ = *std::move(best);
    cost_ = best_cost;
    overflow_ = best_overflow;
    return true;
  }

  /// The solution with the pair merged. Nothing if no device has room for the pair, or if a cycle would arise.
  [[nodiscard]] std::optional<Solution> merged(const Pair& pair) const {
    Solution trial = now_;
    Load load;
    DeviceSet allowed = DeviceSet().set();
    for (const NodeId node : problem_.nodes.ids()) {
      if (trial.stage[node] == pair.from || trial.stage[node] == pair.to) {
        trial.stage[node] = pair.from;
        load.add(problem_.nodes[node].load);
        allowed &= problem_.nodes[node].allowed;
      }
    }
    bool has_home = false;
    for (const DeviceId id : problem_.devices.ids()) {
      has_home |= allowed[index(id)] && load.total() <= job_.room[id];
    }
    if (!allowed[index(trial.device[pair.from])]) {
      trial.device[pair.from] = trial.device[pair.to];
    }
    return has_home ? in_running_order(problem_, std::move(trial)) : std::nullopt;
  }

  const FxJob& job_;
  const Problem& problem_;
  Solution now_;  ///< Its devices only set the nodes' times; `map_to_devices` picks the real ones.
  LinkCost within_;
  Seconds cost_ = 0;
  std::ptrdiff_t steps_left_ = kMergingSteps;
  Bytes overflow_ = 0;  ///< Bytes on the overflow device, or kUnlimited while the partitions do not fit.
};

/// Coarsens a large problem into runs of nodes with the same allowed devices, balanced by node count and by size.
Clusters first_merges(const Problem& problem) {
  double all = 1;
  for (const Problem::Node& node : problem.nodes) {
    all += static_cast<double>(node.load.size);
  }
  Clusters cluster;
  std::uint32_t count = 0;
  double share = 0;
  const Problem::Node* previous = nullptr;
  for (const Problem::Node& node : problem.nodes) {
    const double own = (static_cast<double>(node.load.size) / all) + (1 / static_cast<double>(problem.nodes.size()));
    if (previous != nullptr && (node.allowed != previous->allowed || (share + own) * kMostPartitions > 4)) {
      ++count;
      share = 0;
    }
    share += own;
    previous = &node;
    cluster.add(NodeId{count});
  }
  return cluster;
}

std::optional<Solution> merge(const FxJob& job) {
  if (job.problem.nodes.size() <= kMostPartitions) {
    return Merger(job).run();
  }
  const Coarsening coarse = coarsen(job.problem, first_merges(job.problem));
  if (coarse.problem.nodes.size() > 2 * kMostPartitions) {
    return std::nullopt;
  }
  const std::optional<Solution> found = Merger({coarse.problem, job.room, job.overflow, job.task}).run();
  return found ? std::optional(coarse.expand(*found)) : std::nullopt;
}

}  // namespace

Placement place_cost_aware(const Lowering& lowering, const StrategyOptions& /*options*/) {
  return run_fx_strategy(lowering, "cost_aware", [](const FxJob& job) -> std::optional<Solution> {
    // Merging can leave partitions that pack badly, so also start from size_based's, and improve both by Kernighan-Lin.
    std::optional<Solution> best;
    for (const std::optional<Solution>& start : {merge(job), partition_by_size(job)}) {
      if (start && obeys_rules(job.problem, *start)) {
        Solution found = kernighan_lin(job.problem, job.room, *start, job.overflow);
        if (!best || is_better(dataflow_latency(job.problem, found), dataflow_latency(job.problem, *best))) {
          best = std::move(found);
        }
      }
    }
    if (!best) {  // Start from single nodes: annealing penalizes excess memory, and may yet find a fit.
      best.emplace();
      for (const NodeId node : job.problem.nodes.ids()) {
        best->stage.add(best->device.add(job.problem.fastest(node)));
      }
    }
    best = anneal_dataflow(job.problem, job.room, *std::move(best), job.overflow, kAnnealingStepsAfterMerging);
    return fits(memory_of(job.problem, *best, &Problem::Node::load), job.room) ? best : std::nullopt;
  });
}

}  // namespace cleave
