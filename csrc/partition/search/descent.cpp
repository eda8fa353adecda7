#include <algorithm>

#include "cost/evaluate.h"
#include "partition/search/labelling.h"
#include "partition/search/relabel.h"
#include "partition/search/search.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// The most that a move has to gain for the stages that it adds, as a share of the value.
constexpr double kDearestStages = 0.01;

class Descent {
 public:
  Descent(const Problem& problem, const Solution& start, const RelabelOptions& options)
      : problem_(problem),
        options_(options),
        labelling_(problem, start, options.memory),
        overlaps_(problem.objective == Objective::kLatency && !problem.is_serial()),
        best_(start),
        value_(value_of(problem, start)) {}

  Solution run() && {
    for (bool has_moved = true; has_moved;) {
      has_moved = dissolve_stages();
      for (const std::vector<NodeId>& unit : options_.units) {
        check_interrupt();
        for (const DeviceId to : problem_.devices.ids()) {
          has_moved |= try_move(unit, to);
        }
      }
    }
    return std::move(best_);
  }

 private:
  /// Tries each stage on the device of the one before it, and of the one after. Operators that take no time, as in a
  /// branch that the example does not take, thus follow their neighbours.
  bool dissolve_stages() {
    const std::span<const NodeId> order = labelling_.order();
    bool has_moved = false;
    for (std::size_t first = 0, past = 0; first < order.size(); first = past) {
      while (past < order.size() && labelling_.device_at(past) == labelling_.device_at(first)) {
        ++past;
      }
      const std::span<const NodeId> stage = order.subspan(first, past - first);
      has_moved |= (first > 0 && try_move(stage, labelling_.device_at(first - 1))) ||
                   (past < order.size() && try_move(stage, labelling_.device_at(past)));
    }
    return has_moved;
  }

  /// Keeps a move that fits, and is quicker, or as quick in fewer stages.
  bool try_move(std::span<const NodeId> nodes, DeviceId to) {
    const auto stages = static_cast<double>(labelling_.stages());
    if (labelling_.steps() + steps_ > options_.steps || !labelling_.move(nodes, to)) {
      return false;
    }
    const double more_stages = static_cast<double>(labelling_.stages()) - stages;
    const Seconds price = std::clamp(more_stages * stage_price(problem_, best_, value_), 0.0, kDearestStages * value_);
    const Seconds value = overlaps_ ? value_of(problem_, labelling_.solution()) : labelling_.score().value;
    steps_ += overlaps_ ? 4 * problem_.nodes.size() : 0;
    const bool gains = is_better(value + price, value_) || (more_stages < 0 && !is_better(value_, value));
    if (!gains || !labelling_.measure()) {
      labelling_.undo();
      return false;
    }
    labelling_.keep();
    best_ = labelling_.solution();
    value_ = std::min(value_, value);
    return true;
  }

  const Problem& problem_;
  const RelabelOptions& options_;
  Labelling labelling_;
  bool overlaps_;
  Solution best_;
  Seconds value_;
  std::size_t steps_ = 0;
};

}  // namespace

Solution descend(const Problem& problem, const Solution& start, const RelabelOptions& options) {
  return Descent(problem, start, options).run();
}

}  // namespace cleave
