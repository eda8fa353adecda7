#include "partition/search/solve.h"

#include <algorithm>
#include <array>

#include "cost/bounds/bounds.h"
#include "cost/bounds/obstacle.h"
#include "cost/coarsen.h"
#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/memory_budget.h"
#include "partition/search/search.h"
#include "partition/search/starts.h"

namespace cleave {
namespace {

// A step is roughly one edge visited.
constexpr std::size_t kSlicingSteps = 40'000'000;
constexpr std::size_t kIdealSteps = 150'000'000;
constexpr std::size_t kBranchingSteps = 12'000'000;
constexpr std::size_t kRefiningSteps = 44'000'000;
constexpr std::size_t kRefiningStepsPerNode = 300'000;
constexpr std::size_t kRelabelSteps = 20'000'000;
constexpr std::size_t kRepairSteps = 40'000'000;
constexpr std::size_t kRelabelStepsPerNode = 400'000;
constexpr std::size_t kMostNodesToRelabel = 20'000;
constexpr unsigned kRepairs = 12;
/// Repairs end when their number, times the least excess as a share of a device, passes this.
constexpr double kHopelessExcess = 0.15;
/// For each run of `relabel`, the value over the bound from which it is made.
constexpr std::array kRelabellings{1.003, 1.02, 1.2, 1.2, 1.3, 1.3};

constexpr std::size_t kMostNodesToBranch = 24;
constexpr std::size_t kMostNodesToCoarsen = 200'000;
constexpr std::size_t kMostNodesToRestart = 5'000;
constexpr std::size_t kRestarts = 6;
constexpr unsigned kLocalRuns = 32;
constexpr double kHeat = 0.01;
constexpr double kPolishHeat = 0.002;
constexpr int kMostTightenings = 4;
/// If a device may run several stages, a group is merged into one node only if it spans at most this many ids.
constexpr std::size_t kShortSpan = 12;

class Solver {
 public:
  Solver(const Problem& problem, const SolveOptions& options)
      : problem_(problem),
        options_(options),
        memory_(options.true_memory),
        budget_(problem.capacities(), MemoryBudget::Backoff::kHalfExcess) {
    if (!memory_.of) {
      memory_ = {[&problem](const Solution& each) { return memory_of(problem, each, &Problem::Node::load); },
                 10 * problem.nodes.size()};
    }
  }

  Solved run() && {
    best_.lower_bound = quick_bound(problem_);
    for (const Solution& start : options_.starts) {
      offer(start);
    }
    if (problem_.nodes.size() == 0) {
      offer({});
    }
    if (!best_.solution && !is_settled() && problem_.nodes.size() <= kMostNodesToRelabel && find_obstacle(problem_)) {
      raise_bound(kForever);
    }
    if (!is_settled()) {
      coarsen_problem();
      slice();
    }
    if (!is_settled()) {
      search_exhaustively();
    }
    const bool has_thorough_bound = best_.solution.has_value();
    if (best_.solution && !is_settled()) {
      raise_bound(thorough_bound(problem_, best_.value));
    }
    budget_.retry(kMostTightenings, [&](int round) {
      if (!is_settled()) {
        refine_starts(round);
      }
      if (budget_.has_shrunk()) {
        slice();
      }
    });
    if (!best_.solution && !is_settled() && problem_.nodes.size() <= kMostNodesToRelabel) {
      fit_tightly();
    }
    if (best_.solution && !is_settled() && !has_thorough_bound) {
      raise_bound(thorough_bound(problem_, best_.value));
    }
    if (best_.solution && may_relabel()) {
      relabel_exactly();
    }
    if (best_.solution && !problem_.limits_stages()) {
      offer(stages_for(problem_, best_.solution->labels()));
    }
    if (is_settled()) {
      best_.lower_bound = best_.value;
    }
    return std::move(best_);
  }

 private:
  [[nodiscard]] bool is_settled() const { return !is_better(best_.lower_bound, best_.value); }

  void raise_bound(Seconds bound) { best_.lower_bound = std::max(best_.lower_bound, bound); }
  [[nodiscard]] const Problem& searched() const { return small_ ? small_->problem : problem_; }
  [[nodiscard]] Solution expand(const Solution& solution) const { return small_ ? small_->expand(solution) : solution; }

  /// Keeps a solution that fits and is better, or as good in fewer stages.
  void offer(const Solution& solution) {
    const Seconds value = value_of(problem_, solution);
    const bool is_simpler =
        best_.solution && !is_better(best_.value, value) && solution.device.size() < best_.solution->device.size();
    if (!(is_better(value, best_.value) || is_simpler) || !obeys_rules(problem_, solution)) {
      return;
    }
    if (budget_.admit(memory_.of(solution), [&] { return memory_of(problem_, solution, &Problem::Node::load); })) {
      best_.solution = solution;
      best_.value = value;
    }
  }

  void coarsen_problem() {
    if (problem_.nodes.size() <= kMostNodesToCoarsen) {
      small_ = coarsen_leaves(coarsen_groups(problem_, problem_.limits_stages() ? SIZE_MAX : kShortSpan),
                              *std::ranges::min_element(budget_.capacities()) / 64);
    }
  }

  void slice() {
    starts_.clear();
    for (const auto slicer : {slice_orders, slice_with_ties, slice_beside_overflow}) {
      if (slicer != slice_orders && problem_.nodes.size() > kMostNodesToRelabel) {
        break;
      }
      for (Solution& solution : slicer(searched(), budget_.room(), kSlicingSteps / (slicer == slice_orders ? 1 : 4))) {
        if (obeys_rules(searched(), solution)) {
          starts_.emplace_back(value_of(searched(), solution), std::move(solution));
        }
      }
    }
    std::ranges::stable_sort(starts_, {}, &std::pair<Seconds, Solution>::first);
    for (std::size_t i = 0; i < std::min(starts_.size(), kRestarts); ++i) {
      offer(expand(starts_[i].second));
    }
  }

  /// Finds the best pipeline with one stage on each device. That settles the problem if no device may run a second, and
  /// is a start otherwise.
  void search_pipelines() {
    Problem strict = problem_;
    bool is_exact = true;
    for (const std::vector<DeviceId>& kind : device_kinds(problem_, budget_.capacities())) {
      is_exact = is_exact && problem_.devices[kind.front()].one_stage;
    }
    for (Problem::Processor& device : strict.devices) {
      device.one_stage = true;
    }
    const Coarsening grouped = coarsen_groups(strict, SIZE_MAX);
    const Coarsening relaxed = coarsen_leaves(grouped, kUnlimited);
    const ExactResult result = search_ideals(relaxed.problem, best_.value, is_exact ? kIdealSteps : kIdealSteps / 10);
    if (is_exact) {
      raise_bound(std::max(quick_bound(grouped.problem), result.bound));
    }
    if (result.better) {
      offer(relaxed.expand(*result.better));
    }
  }

  void search_exhaustively() {
    if (problem_.objective == Objective::kThroughput && problem_.nodes.size() <= kMostNodesToRestart) {
      search_pipelines();
    }
    if (!is_settled() && problem_.nodes.size() <= kMostNodesToBranch) {
      const auto accepts = [&](const Solution& solution) { return fits(memory_.of(solution), budget_.capacities()); };
      const ExactResult result = branch_and_bound(problem_, best_.value, accepts, kBranchingSteps);
      raise_bound(result.bound);
      has_tried_all_labels_ = result.bound > 0;
      if (result.better && pays_for_its_stages(*result.better)) {
        offer(*result.better);
      }
    }
  }

  [[nodiscard]] bool pays_for_its_stages(const Solution& solution) const {
    if (!options_.is_noisy || !best_.solution) {
      return true;
    }
    const double more =
        static_cast<double>(solution.device.size()) - static_cast<double>(best_.solution->device.size());
    return value_of(problem_, solution) + (more * stage_price(problem_, *best_.solution, best_.value)) <= best_.value;
  }

  /// Adds the best solution as a start. With no start at all, adds slices that ignore memory, for annealing to repair.
  void add_starts() {
    if (best_.solution) {
      if (std::optional<Solution> start = small_ ? small_->shrink(*best_.solution) : best_.solution;
          start && (starts_.empty() || *start != starts_.front().second)) {
        starts_.emplace(starts_.begin(), best_.value, *std::move(start));
      }
    }
    if (starts_.empty()) {
      for (Solution& solution : slice_orders(searched(), DeviceBytes(budget_.room().size(), kUnlimited), 0)) {
        if (obeys_rules(searched(), solution)) {
          starts_.emplace_back(kForever, std::move(solution));
        }
      }
    }
  }

  /// The step budget for refining. It is a tenth once the best value is within 1% of the lower bound.
  [[nodiscard]] std::size_t effort(int round) const {
    const std::size_t steps = std::min(kRefiningSteps, kRefiningStepsPerNode * searched().nodes.size()) >> round;
    return steps / (best_.value < 1.01 * best_.lower_bound ? 10 : 1);
  }

  /// Anneals the original problem, since coarsening hides some gains, such as running a group's nodes in parallel.
  void polish(const AnnealOptions& options) {
    if (best_.solution && small_ && !is_settled()) {
      if (const auto found = anneal(problem_, budget_.room(), *best_.solution, options)) {
        offer(*found);
      }
    }
  }

  void refine_starts(int round) {
    add_starts();
    const bool is_large = searched().nodes.size() > kMostNodesToRestart;
    polish({effort(round) / 16, kPolishHeat});
    for (unsigned run = 0; run < (is_large ? 1 : kRestarts) && !starts_.empty() && !is_settled(); ++run) {
      const std::size_t steps = is_large ? effort(round) / 2 : effort(round) / 4 / kRestarts;
      if (const auto found =
              refine(searched(), budget_.room(), starts_[run % starts_.size()].second, {steps, kHeat, run})) {
        offer(expand(*found));
      }
    }
    for (unsigned run = 0; run < kLocalRuns && !is_large; ++run) {
      polish({effort(round) * 3 / 4 / kLocalRuns, kHeat, run, Scope::kOneStage});
    }
    polish({kRefiningSteps / 16, 0, 0, Scope::kEachNode});
  }

  [[nodiscard]] bool may_relabel() const {
    return !problem_.limits_stages() && !has_tried_all_labels_ && problem_.nodes.size() > 0 &&
           problem_.nodes.size() <= kMostNodesToRelabel;
  }

  [[nodiscard]] RelabelOptions relabelling(std::size_t steps, unsigned seed) const {
    return {memory_, options_.units, std::min(steps, kRelabelStepsPerNode * problem_.nodes.size()), seed};
  }

  /// Looks for any solution that fits, by the exact memory.
  void fit_tightly() {
    std::vector<Solution> starts = nearly_fitting(problem_, memory_);
    if (!starts.empty()) {
      offer(starts.front());
    }
    for (const Solution& start : options_.starts) {
      if (starts.empty() && obeys_rules(problem_, start)) {
        starts.push_back(start);
      }
    }
    double nearest = 0;
    for (unsigned run = 0; run < kRepairs && may_relabel() && !starts.empty() && !best_.solution; ++run) {
      const Repaired repaired = repair(problem_, starts[run % starts.size()], relabelling(kRepairSteps, run));
      if (repaired.solution) {
        offer(*repaired.solution);
      }
      nearest = run == 0 ? repaired.least_excess : std::min(nearest, repaired.least_excess);
      if (run > 0 && nearest * (run + 1) > kHopelessExcess) {
        return;
      }
    }
  }

  /// Takes more runs while the value is far from the bound.
  void relabel_exactly() {
    for (unsigned run = 0; run < kRelabellings.size() && best_.value > kRelabellings[run] * best_.lower_bound; ++run) {
      if (best_.solution) {
        offer(relabel(problem_, *best_.solution, relabelling(kRelabelSteps, run)));
      }
    }
    if (best_.solution) {
      offer(descend(problem_, *best_.solution, relabelling(kRepairSteps, 0)));
    }
  }

  const Problem& problem_;
  const SolveOptions& options_;
  TrueMemory memory_;
  MemoryBudget budget_;
  std::optional<Coarsening> small_;
  std::vector<std::pair<Seconds, Solution>> starts_;  ///< Of the searched problem, best first.
  Solved best_;
  bool has_tried_all_labels_ = false;
};

}  // namespace

Solved solve(const Problem& problem, const SolveOptions& options) {
  return Solver(problem, options).run();
}

}  // namespace cleave
