#pragma once

#include "cost/time.h"
#include "shard/run_finder.h"

namespace cleave::shard {

/// Estimates the memory and the time that a run takes in some number of pieces. The search compares runs by these, and
/// the plan's own figures come from sizing the code afterwards.
class RunEstimate {
 public:
  RunEstimate(const Timeline& timeline, const RunFinder::Found& found);

  /// The run's arguments and the results that it returns, which could stay with the caller.
  [[nodiscard]] Bytes ends() const { return ends_; }
  /// Of all its operators, and of the one that has most.
  [[nodiscard]] Bytes weights() const { return weights_; }
  [[nodiscard]] Bytes most_weights() const { return most_weights_; }

  /// The most that is live at once, the ends included.
  [[nodiscard]] Bytes peak(std::int64_t pieces) const;
  /// What it takes longer than the whole operators.
  [[nodiscard]] Seconds overhead(std::int64_t pieces, const Rates& rates) const;

 private:
  [[nodiscard]] Bytes peak_of_trip(const Run::Trip& trip, std::vector<Bytes>& tails) const;

  const Timeline& timeline_;
  const RunFinder::Found& found_;
  const std::vector<Bytes>& bytes_;
  std::vector<std::size_t> owner_;     ///< For each step, the one that allocates its results, or Run::kOutside.
  std::vector<std::size_t> last_use_;  ///< For each such owner.
  Bytes around_;                       ///< What is live throughout.
  Bytes ends_ = 0;
  Bytes copied_ = 0;
  Bytes weights_ = 0;
  Bytes most_weights_ = 0;
};

}  // namespace cleave::shard
