// Chooses the weights that stay resident on their devices, and those that a full host leaves in the model's file.

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "partition/stream/stream.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

using Home = FetchTimeline::Home;
using Order = std::vector<std::size_t>;

/// A start fills a device until this many weights in a row have found no room.
constexpr int kMostSkipped = 6;
/// A timeline of more steps gets one start, which skips nothing and tries few amounts of free room.
constexpr std::size_t kMostStepsForAllStarts = 200'000;
/// At first, the annealing accepts a step that loses this share of the time.
constexpr double kFirstThreshold = 0.004;

/// 0, 1/2, 1/4, 3/4, 1/8 and so on, for 0, 1, 2, 3, 4: the smallest of these are spread evenly over any range.
double van_der_corput(std::size_t number) {
  double sum = 0;
  for (double digit = 0.5; number > 0; number /= 2, digit /= 2) {
    sum += digit * static_cast<double>(number % 2);
  }
  return sum;
}

class HomeSearch {
 public:
  HomeSearch(const Lowering& lowering, FetchTimeline& timeline, double doubt)
      : lowering_(lowering),
        timeline_(timeline),
        candidates_(timeline.candidates()),
        host_(lowering.devices.host()),
        doubt_(doubt) {
    Order in_order(candidates_.size());
    std::iota(in_order.begin(), in_order.end(), 0);
    std::ranges::stable_sort(in_order, {}, [&](std::size_t at) { return weight(at).first_user; });
    const bool host_has_a_limit = lowering.devices.capacity(host_) != kUnlimited;
    offloaded_.resize(candidates_.size());
    for (const std::size_t at : in_order) {
      const bool may_be_in_file = host_has_a_limit && weight(at).is_mapped && weight(at).offload == Offload::kIfBest;
      offloaded_[at] = {host_, may_be_in_file || weight(at).offload == Offload::kToFile};
      if (may_be_in_file) {
        for_the_host_.push_back(at);
      }
      if (weight(at).offload == Offload::kIfBest && candidates_[at].reader != kNone<DeviceId> &&
          candidates_[at].reader != host_ && candidates_[at].time > 0) {
        movable_.push_back(at);
      }
    }
  }

  FetchTimeline::Homes run(std::size_t steps) && {
    if (!timeline_.fits(offloaded_)) {
      return std::move(offloaded_);
    }
    // The host is filled before the search, which should know what is slow to fetch, and again with what that leaves.
    fill_host(offloaded_);
    keep_if_best(offloaded_, cost_of(offloaded_));
    start();
    anneal(steps / timeline_.steps());
    fill_host(best_);
    return std::move(best_);
  }

 private:
  [[nodiscard]] const Weight& weight(std::size_t at) const { return lowering_.graph.weights[candidates_[at].weight]; }
  [[nodiscard]] bool is_large() const { return timeline_.steps() > kMostStepsForAllStarts; }
  [[nodiscard]] Home resident(std::size_t at) const { return {candidates_[at].reader}; }

  /// The time that the devices work and wait. Forever, if the homes do not fit.
  Seconds cost_of(const FetchTimeline::Homes& homes) {
    const FetchTimeline::Outcome& outcome = timeline_.schedule(homes);
    if (std::ranges::min(outcome.spare) < 0) {
      return kForever;
    }
    spare_ = outcome.spare;
    const auto total = [&](const IdVector<DeviceId, Seconds>& waits) {
      return timeline_.work() + std::accumulate(waits.begin(), waits.end(), 0.0);
    };
    const Seconds time = total(outcome.waits);
    if (outcome.link_time <= 0 || timeline_.work() <= 0) {
      return time;
    }
    // Overlap matters most where the link takes as long as the work, so wrong costs would hurt most there.
    return time *
           std::pow(total(timeline_.waits_with(timeline_.work() / outcome.link_time)) / timeline_.work(), doubt_);
  }

  void keep_if_best(const FetchTimeline::Homes& homes, Seconds cost) {
    if (cost < best_cost_) {
      best_ = homes;
      best_cost_ = cost;
    }
  }

  /// Puts the weights of `order` on a device, as far as they fit. Returns those that it has put there.
  Order fill(FetchTimeline::Homes& homes, std::span<const std::size_t> order, DeviceId device) {
    Order taken;
    for (int skipped = 0; !order.empty() && skipped < (is_large() ? 1 : kMostSkipped); ++skipped) {
      const auto with_first = [&](std::size_t count) {
        FetchTimeline::Homes trial = homes;
        for (const std::size_t at : order.first(count)) {
          trial[at] = {device};
        }
        return trial;
      };
      std::size_t most = 0;
      for (std::size_t too_many = order.size() + 1; most + 1 < too_many;) {
        const std::size_t middle = std::midpoint(most, too_many);
        if (timeline_.fits(with_first(middle), device)) {
          most = middle;
        } else {
          too_many = middle;
        }
      }
      homes = with_first(most);
      taken.insert(taken.end(), order.begin(), order.begin() + static_cast<std::ptrdiff_t>(most));
      order = order.subspan(std::min(most + 1, order.size()));
    }
    return taken;
  }

  /// Sorts weights, which come in the order of their use, by `rank`. Any first few of one rank are spread evenly.
  template <class Rank>
  static Order spread_by(const Order& weights, const Rank& rank) {
    std::map<double, Order> by_rank;
    for (const std::size_t at : weights) {
      by_rank[rank(at)].push_back(at);
    }
    Order order;
    for (const auto& [own, members] : by_rank) {
      std::vector<bool> is_taken(members.size());
      for (std::size_t number = 0, left = members.size(); left > 0; ++number) {
        const auto place = static_cast<std::size_t>(van_der_corput(number) * static_cast<double>(members.size()));
        if (!is_taken[place]) {
          is_taken[place] = true;
          order.push_back(members[place]);
          --left;
        }
      }
    }
    return order;
  }

  /// The host takes the weights that it reads itself, and then as many as it can of those that are streamed.
  void fill_host(FetchTimeline::Homes& homes) {
    Order waiting;
    std::ranges::copy_if(for_the_host_, std::back_inserter(waiting), [&](std::size_t at) { return homes[at].in_file; });
    const auto rank = [&](std::size_t at) { return candidates_[at].is_read_on_host ? 0 : 1; };
    fill(homes, spread_by(waiting, rank), host_);
  }

  /// Fills the devices in several orders, each to the brim and with more and more room left for fetches.
  void start() {
    const auto price = [&](std::size_t at) {  // Of a byte.
      return candidates_[at].time / static_cast<double>(candidates_[at].bytes) * (candidates_[at].is_awaited ? 2 : 1);
    };
    const auto by_price = [&](std::size_t at) { return -std::round(std::log2(price(at))); };
    const auto by_fine_price = [&](std::size_t at) { return -std::round(16 * std::log2(price(at))); };
    const auto by_price_and_size = [&](std::size_t at) {
      return (100 * by_price(at)) - std::round(std::log2(static_cast<double>(candidates_[at].bytes)));
    };
    for (const Order& order :
         {spread_by(movable_, by_price), spread_by(movable_, by_fine_price), spread_by(movable_, by_price_and_size)}) {
      FetchTimeline::Homes homes = offloaded_;
      Order taken;
      for (const DeviceId device : lowering_.devices.ids()) {
        Order own;
        std::ranges::copy_if(order, std::back_inserter(own),
                             [&](std::size_t at) { return candidates_[at].reader == device; });
        std::ranges::copy(fill(homes, own, device), std::back_inserter(taken));
      }
      std::vector<std::size_t> place(candidates_.size());
      for (std::size_t at = 0; at < order.size(); ++at) {
        place[order[at]] = at;
      }
      std::ranges::sort(taken, {}, [&](std::size_t at) { return place[at]; });
      keep_if_best(homes, cost_of(homes));
      for (double stride = 1; !taken.empty(); stride *= is_large() ? 8 : 1.2) {
        for (std::size_t count = static_cast<std::size_t>(stride); count > 0 && !taken.empty(); --count) {
          homes[taken.back()] = offloaded_[taken.back()];
          taken.pop_back();
        }
        keep_if_best(homes, cost_of(homes));
      }
      if (is_large()) {
        return;
      }
    }
  }

  /// Threshold accepting. A step evicts up to two weights, and brings up to three in.
  void anneal(std::size_t trials) {
    if (movable_.empty()) {
      return;
    }
    std::vector<double> chances;  // Summed up. The many small weights would otherwise take most trials.
    for (const std::size_t at : movable_) {
      chances.push_back((chances.empty() ? 0 : chances.back()) + std::sqrt(static_cast<double>(candidates_[at].bytes)));
    }
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a plan is the same on every run.
    FetchTimeline::Homes homes = best_;
    const auto pick = [&](bool is_resident) {
      constexpr int kMostDraws = 16;
      for (int draw = 0; draw < kMostDraws; ++draw) {
        const double point = chances.back() * static_cast<double>(random()) / (std::mt19937::max() + 1.0);
        const std::size_t at = movable_[std::ranges::upper_bound(chances, point) - chances.begin()];
        if ((homes[at] == resident(at)) == is_resident) {
          return at;
        }
      }
      return SIZE_MAX;
    };
    Seconds cost = cost_of(homes);
    DeviceBytes spare = spare_;
    trials = std::min(trials, 8 * movable_.size() * movable_.size());
    for (std::size_t trial = 0; trial < trials; ++trial) {
      check_interrupt();
      const FetchTimeline::Homes before = homes;
      DeviceBytes room = spare;
      const std::size_t evictions = random() % 3;
      const std::size_t arrivals = (evictions == 0 ? 1 : 0) + (random() % 3);
      for (std::size_t count = 0; count < evictions; ++count) {
        if (const std::size_t at = pick(/*is_resident=*/true); at != SIZE_MAX) {
          homes[at] = offloaded_[at];
          room[candidates_[at].reader] += candidates_[at].bytes;
        }
      }
      for (std::size_t count = 0; count < arrivals; ++count) {
        // One that seems too large may still fit, if its own copy is what leaves the least room.
        if (const std::size_t at = pick(/*is_resident=*/false);
            at != SIZE_MAX && (candidates_[at].bytes <= room[candidates_[at].reader] || random() % 8 == 0)) {
          homes[at] = resident(at);
          room[candidates_[at].reader] -= candidates_[at].bytes;
        }
      }
      const double left = 1 - (static_cast<double>(trial) / static_cast<double>(trials));
      const Seconds own = homes == before ? kForever : cost_of(homes);
      if (own <= cost * (1 + (kFirstThreshold * left * left))) {
        cost = own;
        spare = spare_;
        keep_if_best(homes, cost);
      } else {
        homes = before;
      }
    }
  }

  const Lowering& lowering_;
  FetchTimeline& timeline_;
  const std::vector<FetchTimeline::Candidate>& candidates_;
  DeviceId host_;
  double doubt_;
  FetchTimeline::Homes offloaded_;  ///< Each candidate's home if it is not resident.
  Order movable_;                   ///< The candidates that may be resident, in the order of their use.
  Order for_the_host_;              ///< Those that may be on the host or in the file, likewise.
  DeviceBytes spare_;               ///< Of the latest homes that `cost_of` found to fit.
  FetchTimeline::Homes best_;
  Seconds best_cost_ = kForever;
};

}  // namespace

FetchTimeline::Homes choose_homes(const Lowering& lowering, FetchTimeline& timeline, std::size_t steps, double doubt) {
  return HomeSearch(lowering, timeline, doubt).run(steps);
}

}  // namespace cleave
