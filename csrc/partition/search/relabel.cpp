#include "partition/search/relabel.h"

#include <algorithm>
#include <cmath>

#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/search/labelling.h"
#include "partition/search/random_moves.h"
#include "partition/search/search.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kRelabelRounds = 60;
/// First temperatures, as shares of a device's memory and of the start's value, and the share of them left at the end.
constexpr double kRepairHeat = 0.02;
constexpr double kRelabelHeat = 0.01;
constexpr double kRelabelCooling = 0.05;
/// While it repairs, time counts this much beside the excess: enough to keep needless stages out.
constexpr double kRepairTimeWeight = 0.01;

/// The mean capacity of the devices with a limit.
double mean_capacity(const Problem& problem) {
  double sum = 1;
  double count = 0;
  for (const Problem::Processor& device : problem.devices) {
    if (device.capacity != kUnlimited) {
      sum += static_cast<double>(device.capacity);
      ++count;
    }
  }
  return sum / std::max(count, 1.0);
}

class LabelAnnealer {
 public:
  LabelAnnealer(const Problem& problem, const Solution& start, const RelabelOptions& options)
      : options_(options),
        labelling_(problem, start, options.memory),
        moves_(problem, labelling_, options),
        score_(labelling_.score()),
        scale_(std::max(score_.value, 1e-30)),
        stage_price_(stage_price(problem, start, 1)),
        byte_price_(1 / mean_capacity(problem)) {}

  Repaired run_until_it_fits() {
    time_weight_ = kRepairTimeWeight;
    if (score_.excess == 0) {
      return {labelling_.solution(), 0};
    }
    Bytes least_excess = score_.excess;
    for (std::size_t round = 1; round <= kRelabelRounds && !best_; ++round) {
      temperature_ = kRepairHeat * std::pow(kRelabelCooling, static_cast<double>(round) / kRelabelRounds);
      while (is_within(round) && !best_) {
        try_a_move();
        least_excess = std::min(least_excess, score_.excess);
      }
    }
    return {best_, byte_price_ * static_cast<double>(least_excess)};
  }

  std::optional<Solution> run_for_speed() {
    best_value_ = value_of_trial(score_);
    for (std::size_t round = 1; round <= kRelabelRounds; ++round) {
      temperature_ = kRelabelHeat * std::pow(kRelabelCooling, static_cast<double>(round) / kRelabelRounds);
      std::ptrdiff_t balance = 0;
      while (is_within(round)) {
        try_a_move();
        balance += score_.excess > 0 ? 1 : -1;
      }
      byte_price_ *= balance > 0 ? 1.5 : 0.9;  // So that about half of the labellings that it visits fit.
    }
    return best_;
  }

 private:
  bool is_within(std::size_t round) {
    check_interrupt();
    return labelling_.steps() + (20 * ++trials_) < options_.steps * round / kRelabelRounds;
  }

  [[nodiscard]] double value_of_trial(const IncrementalEvaluator::Score& score) const {
    return (score.value / scale_) + (stage_price_ * static_cast<double>(labelling_.stages()));
  }

  [[nodiscard]] double energy(const IncrementalEvaluator::Score& score) const {
    return (time_weight_ * ((score.smooth / scale_) + (stage_price_ * static_cast<double>(labelling_.stages())))) +
           (byte_price_ * static_cast<double>(score.excess));
  }

  /// Most moves fail by the forecast. The others are measured exactly, while that takes less than half of the steps.
  void try_a_move() {
    const double limit = energy(score_) - (temperature_ * std::log(moves_.chance()));
    const bool has_moved = moves_.make();
    IncrementalEvaluator::Score score = labelling_.score();
    if (!has_moved || energy(score) > limit) {
      labelling_.undo();
      return;
    }
    const bool may_be_best = is_better(value_of_trial(score), best_value_);
    if ((may_be_best && score.excess == 0) || 2 * measured_ * options_.memory.steps < labelling_.steps()) {
      ++measured_;
      if (labelling_.measure() && may_be_best) {
        best_ = labelling_.solution();
        best_value_ = value_of_trial(score);
      }
      score = labelling_.score();
    }
    if (energy(score) > limit) {
      labelling_.undo();
      return;
    }
    moves_.note_borders();
    labelling_.keep();
    score_ = score;
  }

  const RelabelOptions& options_;
  Labelling labelling_;
  RandomMoves moves_;
  IncrementalEvaluator::Score score_;
  Seconds scale_;  ///< The start's value. Energies and temperatures are shares of it.
  double stage_price_;
  double byte_price_;
  double time_weight_ = 1;
  double temperature_ = 0;
  std::size_t trials_ = 0;
  std::size_t measured_ = 0;
  std::optional<Solution> best_;
  double best_value_ = kForever;
};

}  // namespace

Repaired repair(const Problem& problem, const Solution& start, const RelabelOptions& options) {
  return LabelAnnealer(problem, start, options).run_until_it_fits();
}

Solution relabel(const Problem& problem, const Solution& start, const RelabelOptions& options) {
  return LabelAnnealer(problem, start, options).run_for_speed().value_or(start);
}

}  // namespace cleave
