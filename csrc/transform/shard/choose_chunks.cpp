#include <algorithm>
#include <set>

#include "shard/choose.h"
#include "shard/run_estimate.h"
#include "support/interrupt.h"

namespace cleave::shard {
namespace {

constexpr std::int64_t kMostPieces = 128;
constexpr std::int64_t kMostHeadShards = 16;
/// How many places a run may reach from the operator that it is made for, and how many borders are tried on each side.
constexpr std::size_t kReach = 1500;
constexpr std::size_t kMostBorders = 8;
constexpr double kLinkBytesPerSecond = 1.2e10;

/// By how much the item at a place is over the room.
Bytes excess_at(const Timeline& timeline, const TaskGraph& sized, const Room& room, std::size_t place) {
  const Timeline::Item& item = timeline.items[timeline.order[place]];
  return room.is_for(sized.tasks[item.task]) ? timeline.needed[place] - room.beside(item.weights) : 0;
}

bool is_over_room(const Timeline& timeline, const TaskGraph& sized, const Room& room) {
  return std::ranges::any_of(timeline.place,
                             [&](std::size_t place) { return excess_at(timeline, sized, room, place) > 0; });
}

class ChunkChooser {
 public:
  ChunkChooser(const Analysis& analysis, const MethodAnalysis& method, const PlanRequest& request,
               const ExampleValues& values, const Room& room, Timeline timeline)
      : sized_(request.model.graph),
        room_(room),
        timeline_(std::move(timeline)),
        finder_(analysis, method, sized_, values, timeline_, room.devices),
        is_taken_(timeline_.items.size(), false),
        is_tried_(timeline_.items.size(), false) {
    for (const DeviceId id : request.devices.offered()) {
      if (room.devices[index(id)]) {
        rates_ = rates_of(request.devices[id]);
      }
    }
  }

  /// Takes the operator that is furthest over the room, and finds the best run around it, until none is left.
  void add_runs(std::vector<Plan::Chunking>& chunks) {
    while (const std::optional<std::size_t> seed = worst_item()) {
      check_interrupt();
      is_tried_[*seed] = true;
      if (std::optional<Option> best = best_option(*seed)) {
        chunks.push_back(take(*best));
      }
    }
  }

 private:
  struct Option {
    RunFinder::Spread spread;
    RunFinder::Found found;
    std::int64_t pieces = 0;
    bool on_caller = false;
    Bytes excess = 0;
    Seconds price = 0;  ///< For each operator that it brings within the room.
  };

  [[nodiscard]] Bytes excess(std::size_t item) const {
    return excess_at(timeline_, sized_, room_, timeline_.place[item]);
  }

  [[nodiscard]] std::optional<std::size_t> worst_item() const {
    std::optional<std::size_t> worst;
    for (const std::size_t item : timeline_.order) {
      if (!is_taken_[item] && !is_tried_[item] && finder_.has_rule(item) && timeline_.items[item].made > 0 &&
          excess(item) > (worst ? excess(*worst) : 0)) {
        worst = item;
      }
    }
    return worst;
  }

  /// The places from `seed` to `bound` at which a run might end: each has less crossing it than all nearer ones.
  [[nodiscard]] std::vector<std::size_t> borders(std::size_t seed, std::size_t bound, bool forwards) const {
    std::vector<std::size_t> places;
    Bytes least = kUnlimited;
    for (std::size_t place = seed;; place = forwards ? place + 1 : place - 1) {
      const std::size_t item = timeline_.order[place];
      // A result that is only returned may be put together on the caller's device, however large it is.
      const bool is_last = forwards && place == bound && bound + 2 == timeline_.order.size();
      const Bytes crossing = timeline_.crossing[forwards ? place + 1 : place];
      if (is_last || (finder_.has_rule(item) && crossing < least)) {
        least = crossing;
        places.push_back(place);
      }
      if (place == bound) {
        break;
      }
    }
    if (places.size() > kMostBorders) {  // The nearest leave too much outside the run.
      const auto has_room = [&](std::size_t place) {
        return timeline_.crossing[forwards ? place + 1 : place] < room_.activations;
      };
      places.erase(places.begin(), std::min(std::ranges::find_if(places, has_room), places.end() - kMostBorders));
      places.erase(places.begin() + kMostBorders - 1, places.end() - 1);
    }
    return places;
  }

  [[nodiscard]] std::optional<Option> best_option(std::size_t seed) const {
    const std::size_t place = timeline_.place[seed];
    std::size_t first = place;
    std::size_t last = place;
    while (first > 1 && place - first < kReach && !is_taken_[timeline_.order[first - 1]]) {
      --first;
    }
    while (last + 2 < timeline_.order.size() && last - place < kReach && !is_taken_[timeline_.order[last + 1]]) {
      ++last;
    }
    std::optional<Option> best;
    for (const RunFinder::Spread& spread : finder_.spreads(seed, first, last)) {
      std::set<std::vector<std::size_t>> seen;
      for (const std::size_t from : borders(place, first, /*forwards=*/false)) {
        for (const std::size_t to : borders(place, last, /*forwards=*/true)) {
          std::optional<RunFinder::Found> found = finder_.find(spread, seed, from, to, last);
          if (!found || !seen.insert(found->members).second || found->run.extent().known() < 2) {
            continue;
          }
          Option option = sized_option(*std::move(found));
          if (!best || std::pair(option.excess, option.price) < std::pair(best->excess, best->price)) {
            option.spread = spread;
            best = std::move(option);
          }
        }
      }
    }
    // A run that stays over the room may still fit, as the room is an estimate. It must at least gain something.
    const Bytes most_excess = std::max<Bytes>(excess(seed) - (timeline_.needed[place] / 8), 0);
    return best && best->excess <= most_excess ? best : std::nullopt;
  }

  /// Gives a run the fewest pieces with which it fits, or else with which it comes near its least memory.
  [[nodiscard]] Option sized_option(RunFinder::Found found) const {
    Option option{{}, std::move(found)};
    const RunEstimate estimate(timeline_, option.found);
    option.on_caller = estimate.ends() > room_.activations / 4;
    const auto peak = [&](std::int64_t pieces) {
      return estimate.peak(pieces) - (option.on_caller ? estimate.ends() : 0);
    };
    const std::int64_t most = std::min(option.found.run.extent().known(), kMostPieces);
    const Bytes least = peak(most);
    const bool holds_weights = room_.streams && least <= room_.beside(estimate.weights());
    const Bytes room = room_.beside(holds_weights ? estimate.weights() : estimate.most_weights());
    const Bytes wanted = least <= room ? room : least + (least / 16);
    std::int64_t too_few = 1;
    for (option.pieces = most; option.pieces - too_few > 1;) {
      const std::int64_t middle = (too_few + option.pieces) / 2;
      (peak(middle) <= wanted ? option.pieces : too_few) = middle;
    }
    option.excess = std::max<Bytes>(least - room, 0);
    Seconds overhead = estimate.overhead(option.pieces, rates_);
    if (room_.streams && !holds_weights) {
      overhead += static_cast<double>((option.pieces - 1) * estimate.weights()) / kLinkBytesPerSecond;
    }
    const auto helped =
        std::ranges::count_if(option.found.item_of_step, [&](std::size_t item) { return excess(item) > 0; });
    option.price = overhead / static_cast<double>(std::max<std::ptrdiff_t>(helped, 1));
    return option;
  }

  /// The name of what a run cuts: that of a factor, or else a guess from the dimension's place.
  static std::string rule_name(const Run& run) {
    std::string_view name;
    for (const Run::Step& step : run.steps) {  // The features of a projection are the heads of what follows.
      if (name != "head" && step.factor != kWhole && !step.rule.factors[step.factor].name.empty()) {
        name = step.rule.factors[step.factor].name;
      }
    }
    for (const Run::Step& step : run.steps) {  // Attention that is written out.
      const std::size_t from_the_end = step.rule.results.front().shape.size() - step.results.front().dim;
      if (name != "tile" && step.node->kind() == aten::softmax && step.results.front().dim > 0 &&
          step.rule.results.front().shape.size() == 4) {
        return from_the_end == 2 ? "query" : "head";
      }
    }
    if (!name.empty()) {
      return std::string(name);
    }
    const auto rank_of = [](const Run::Step& step) {
      return std::min<std::size_t>(step.rule.results.front().shape.size(), 3);
    };
    const Run::Step& widest = *std::ranges::max_element(run.steps, {}, rank_of);
    const std::size_t dim = widest.results.front().dim;
    if (dim == 0) {
      return "batch";
    }
    return dim == 1 && widest.rule.results.front().shape.size() == 3 ? "token" : fmt::format("dimension {}", dim);
  }

  Plan::Chunking take(const Option& option) {
    const auto& [members, later, item_of_step, result_bytes, run] = option.found;
    const std::int64_t length = ceil_div(run.extent(), option.pieces).known();
    Plan::Chunking chunking{rule_name(run), "same sums", ceil_div(run.extent(), length).known(), length,
                            option.on_caller};
    if (chunking.rule == "head" && room_.devices.count() > 1 && chunking.pieces <= kMostHeadShards) {
      chunking.length = 0;  // Each shard of the heads gets nodes of its own, which any device can take.
    }
    for (const std::size_t item : members) {
      chunking.nodes.push_back(finder_.describe(option.spread, option.found, item));
      is_taken_[item] = true;
    }
    const std::size_t first = timeline_.place[members.front()];
    std::vector<std::size_t> order;
    for (std::size_t place = first; place <= timeline_.place[members.back()]; ++place) {
      if (const std::size_t item = timeline_.order[place]; !is_taken_[item] && std::ranges::count(later, item) == 0) {
        order.push_back(item);
      }
    }
    order.insert(order.end(), members.begin(), members.end());
    order.insert(order.end(), later.begin(), later.end());
    timeline_.reorder(first, order);
    return chunking;
  }

  const TaskGraph& sized_;
  const Room& room_;
  Timeline timeline_;
  RunFinder finder_;
  Rates rates_{1, 1};
  std::vector<bool> is_taken_;  ///< By item.
  std::vector<bool> is_tried_;
};

}  // namespace

bool needs_chunks(const Analysis& analysis, const PlanRequest& request, const Room& room) {
  for (const MethodAnalysis& method : analysis.methods) {
    const auto is_over = [&](const Timeline& timeline) { return is_over_room(timeline, request.model.graph, room); };
    if (std::ranges::any_of(timelines_of(analysis, method, request.model.graph), is_over)) {
      return true;
    }
  }
  return false;
}

std::vector<Plan::Chunking> choose_chunks(const Analysis& analysis, const PlanRequest& request,
                                          const ExampleValues& values, const Room& room) {
  std::vector<Plan::Chunking> chunks;
  for (const MethodAnalysis& method : analysis.methods) {
    for (Timeline& timeline : timelines_of(analysis, method, request.model.graph)) {
      if (is_over_room(timeline, request.model.graph, room)) {
        ChunkChooser(analysis, method, request, values, room, std::move(timeline)).add_runs(chunks);
      }
    }
  }
  return chunks;
}

}  // namespace cleave::shard
