#include "shard/run_estimate.h"

#include <algorithm>
#include <set>

#include <numeric>
#include "shard/trips.h"

namespace cleave::shard {
namespace {

/// The first trip runs ahead of the results by all its windows, and later ones have tails.
constexpr std::int64_t kTripsEstimated = 3;

Bytes share(Bytes whole, const Size& rows, const Size& extent) {
  return static_cast<Bytes>(static_cast<double>(whole) * static_cast<double>(rows.known()) /
                            static_cast<double>(extent.known()));
}

}  // namespace

RunEstimate::RunEstimate(const Timeline& timeline, const RunFinder::Found& found)
    : timeline_(timeline),
      found_(found),
      bytes_(found.result_bytes),
      last_use_(found.run.steps.size()),
      around_(timeline.outside) {
  const Run& run = found.run;
  for (std::size_t at = 0; at < run.steps.size(); ++at) {
    const Run::Step& step = run.steps[at];
    const Timeline::Item& item = timeline.items[found.item_of_step[at]];
    const std::size_t source = step.inputs.front().source.step;
    const std::size_t viewed = source == Run::kOutside ? source : owner_[source];
    owner_.push_back(item.made > 0 || step.keeps_tail ? at : viewed);
    last_use_[at] = at;
    for (const Run::Step::Input& input : step.inputs) {
      if (input.source.step != Run::kOutside && owner_[input.source.step] != Run::kOutside) {
        last_use_[owner_[input.source.step]] = at;
      }
    }
    copied_ += step.keeps_tail ? bytes_[at] : 0;
    weights_ += item.weights;
    most_weights_ = std::max(most_weights_, item.weights);
  }
  for (const Run::Output& output : run.outputs) {
    const Run::Step& step = run.steps[output.source.step];
    const Bytes bytes = bytes_[output.source.step] / std::ssize(step.results);
    around_ += bytes;
    copied_ += bytes;
    ends_ += is_only_returned(step.rule.results[output.source.result].value) ? bytes : 0;
  }

  const std::set<std::size_t> members(found.members.begin(), found.members.end());
  const std::set<std::size_t> later(found.later.begin(), found.later.end());
  const auto is_after = [&](std::size_t item) {
    return later.contains(item) || timeline.place[item] > timeline.place[found.members.back()];
  };
  const auto is_not_before = [&](std::size_t item) { return members.contains(item) || is_after(item); };
  for (const Timeline::Storage& storage : timeline.storages) {
    const bool is_argument = storage.maker == 0;
    if (is_not_before(storage.maker) || std::ranges::none_of(storage.users, is_not_before) ||
        (is_argument && std::ranges::all_of(storage.users, is_after))) {
      continue;
    }
    around_ += storage.bytes;
    ends_ += is_argument && std::ranges::all_of(storage.users, is_not_before) ? storage.bytes : 0;
  }
}

Bytes RunEstimate::peak_of_trip(const Run::Trip& trip, std::vector<Bytes>& tails) const {
  const Run& run = found_.run;
  Bytes live = std::reduce(tails.begin(), tails.end());
  Bytes peak = 0;
  std::vector<Bytes> freed(run.steps.size());
  for (std::size_t at = 0; at < run.steps.size(); ++at) {
    const Run::Step& step = run.steps[at];
    const Timeline::Item& item = timeline_.items[found_.item_of_step[at]];
    const Rows& rows = trip.rows[step.makes];
    const Size& extent = step.results.front().extent;
    Bytes made = share(item.made, rows.end - rows.first, extent);
    peak = std::max(peak, live + made + share(item.workspace, rows.end - rows.first, extent));
    live -= std::exchange(freed[at], 0);
    if (step.keeps_tail) {
      const Run::Trip::Detail& detail = trip.steps[at];
      const Bytes buffer = share(bytes_[at], rows.end - detail.buffer_first, extent);
      const Bytes tail = share(bytes_[at], rows.end - detail.tail_first, extent);
      const Bytes piece =
          detail.buffer_first.is_same(rows.first) ? 0 : share(bytes_[at], rows.end - rows.first, extent);
      peak = std::max(peak, live + buffer + std::max(piece, tail - tails[at]));
      live += tail - std::exchange(tails[at], tail);
      made = buffer;
    }
    if (last_use_[at] > at) {
      live += made;
      freed[last_use_[at]] += made;
    }
  }
  return peak;
}

Bytes RunEstimate::peak(std::int64_t pieces) const {
  const Run& run = found_.run;
  const Size length = ceil_div(run.extent(), pieces);
  Shape done(run.steps.size(), 0);
  std::vector<Bytes> tails(run.steps.size());
  Bytes peak = 0;
  for (std::int64_t number = 0;
       number < (run.has_windows() ? kTripsEstimated : 1) && (length * number).known() < run.extent().known();
       ++number) {
    const Run::Trip trip = run.trip(length * number, least(length * (number + 1), run.extent()),
                                    [&](std::size_t step) { return done[step]; });
    peak = std::max(peak, peak_of_trip(trip, tails));
    std::ranges::transform(run.steps, done.begin(), [&](const Run::Step& step) { return trip.rows[step.makes].end; });
  }
  return around_ + peak;
}

Seconds RunEstimate::overhead(std::int64_t pieces, const Rates& rates) const {
  double read_again = 0;  // Each trip reads all of the tensors that are not cut.
  for (std::size_t at = 0; at < found_.run.steps.size(); ++at) {
    const Run::Step& step = found_.run.steps[at];
    const double elements =
        static_cast<double>(product(step.rule.results.front().shape).known() * std::ssize(step.results));
    for (std::size_t operand = 0; operand < step.rule.operands.size(); ++operand) {
      if (std::ranges::count(step.inputs, operand, &Run::Step::Input::operand) == 0) {
        read_again += static_cast<double>(product(step.rule.operands[operand].shape).known() * bytes_[at]) / elements;
      }
    }
  }
  const Seconds trip = (static_cast<double>(found_.run.steps.size()) * rates.call) + (read_again / rates.bytes);
  return (static_cast<double>(pieces - 1) * trip) + (2 * static_cast<double>(copied_) / rates.bytes);
}

}  // namespace cleave::shard
