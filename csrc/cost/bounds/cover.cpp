#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "cost/bounds/bounds.h"
#include "cost/bounds/subset_diagram.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostKindsToCover = 4;
/// The states in all layers of all diagrams together, and the limits for one layer.
constexpr std::size_t kDiagramStates = 200'000;
constexpr std::size_t kFewestLayerStates = 8;
constexpr std::size_t kMostLayerStates = 2048;
/// The prizes that the quickest device has to collect.
constexpr int kPrizesPerDevice = 64;
constexpr std::size_t kMostCoverRounds = 400;
constexpr std::size_t kCoverRoundsPerNode = 8;
/// A round lowers the prizes by the first share at the start, and by the second at the end.
constexpr double kFirstRate = 0.3;
constexpr double kLastRate = 0.03;
constexpr double kFloatError = 1e-5;
constexpr double kCloseEnough = 0.995;

/// Every node is on some device, so the devices together collect all the prizes, however those are shared out among the
/// nodes. The time that they need for that is a lower bound. Each round lowers the prizes in the sets that were
/// cheapest to collect (multiplicative weights), which approaches the dual of the linear program that covers the nodes.
class CoverBound {
 public:
  CoverBound(const Problem& problem, const DeviceKinds& kinds, Seconds known)
      : kinds_(kinds), known_(known), prizes_(problem.nodes.size()) {
    const std::size_t states =
        std::clamp(kDiagramStates / problem.nodes.size() / kinds.size(), kFewestLayerStates, kMostLayerStates);
    double speed = 0;
    double top_speed = 0;
    for (const std::vector<DeviceId>& kind : kinds) {
      diagrams_.emplace_back(problem, kind.front(), states);
      const IdVector<NodeId, Seconds>& times = problem.times[problem.devices[kind.front()].column];
      const double own = 1 / std::accumulate(times.begin(), times.end(), 1e-30);
      speed += own * static_cast<double>(kind.size());
      top_speed = std::max(top_speed, own);
    }
    total_ = static_cast<int>(std::lround(kPrizesPerDevice * speed / top_speed)) + 1;
    most_ = kinds.size() == 1 ? kPrizesPerDevice + 1 : std::min(total_, kPrizesPerDevice * 3 / 2);
    for (const NodeId node : problem.nodes.ids()) {
      shares_.add(problem.time(node, problem.fastest(node)));
    }
  }

  Seconds run(std::size_t steps) {
    std::size_t steps_a_round = 1;
    for (const SubsetDiagram& diagram : diagrams_) {
      steps_a_round += diagram.arcs() * static_cast<std::size_t>(most_ / 8);
    }
    Seconds best = 0;
    const std::size_t rounds =
        std::min({steps / steps_a_round, kMostCoverRounds, kCoverRoundsPerNode * shares_.size()});
    for (std::size_t round = 0; round < rounds && best < kCloseEnough * known_; ++round) {
      check_interrupt();
      const double done = static_cast<double>(round) / static_cast<double>(rounds);
      best = std::max(best, try_prizes(kFirstRate * std::pow(kLastRate / kFirstRate, done)));
    }
    return best * (1 - kFloatError);
  }

 private:
  /// Rounds the shares to whole prizes, so that any run of nodes gets its due to within one.
  void round_shares() {
    const double all = std::accumulate(shares_.begin(), shares_.end(), 0.0);
    double sum = static_cast<double>(random_() % 1000) / 1000;
    int given = 0;
    for (const NodeId node : shares_.ids()) {
      shares_[node] *= total_ / all;
      sum += shares_[node];
      prizes_[node] = static_cast<int>(sum) - given;
      given += prizes_[node];
    }
    given_ = given;
  }

  Seconds try_prizes(double rate) {
    round_shares();
    std::vector<std::span<const float>> costs;
    costs.reserve(diagrams_.size());
    for (SubsetDiagram& diagram : diagrams_) {
      costs.push_back(diagram.collect(prizes_, most_));
    }
    // Raise the time until the devices collect everything, or until one of them has more than its table can tell.
    std::vector<int> amounts(kinds_.size());
    const auto next_cost = [&](std::size_t kind) { return costs[kind][amounts[kind] + 1]; };
    Seconds time = 0;
    for (int collected = 0; collected < given_ && std::ranges::max(amounts) < most_;) {
      const std::size_t kind = std::ranges::min(std::views::iota(std::size_t{0}, kinds_.size()), {}, next_cost);
      time = next_cost(kind);
      if (time == kForever) {
        return kForever;
      }
      ++amounts[kind];
      collected += static_cast<int>(kinds_[kind].size());
    }
    const std::size_t most_alike = std::ranges::max(kinds_, {}, &std::vector<DeviceId>::size).size();
    for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
      const double factor =
          std::exp(-rate * static_cast<double>(kinds_[kind].size()) / static_cast<double>(most_alike));
      for (const NodeId node : diagrams_[kind].cheapest_set(prizes_, amounts[kind])) {
        shares_[node] *= factor;
      }
    }
    return time;
  }

  const DeviceKinds& kinds_;
  Seconds known_;
  std::vector<SubsetDiagram> diagrams_;  ///< By kind.
  IdVector<NodeId, double> shares_;
  IdVector<NodeId, int> prizes_;
  int total_ = 0;
  int given_ = 0;
  int most_ = 0;            ///< The most that one device's table counts to.
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): the same bound each time.
};

}  // namespace

Seconds cover_bound(const Problem& problem, const DeviceKinds& kinds, Seconds known, std::size_t steps) {
  if (kinds.size() > kMostKindsToCover || work_bound(problem, kinds) == 0) {
    return 0;
  }
  return CoverBound(problem, kinds, known).run(steps);
}

}  // namespace cleave
