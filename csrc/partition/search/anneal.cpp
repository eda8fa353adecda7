#include <algorithm>
#include <cmath>
#include <random>

#include "partition/search/incremental_evaluator.h"
#include "partition/search/node_bag.h"
#include "partition/search/search.h"
#include "partition/search/snapshot.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostMoved = 96;
constexpr std::size_t kLongestStretch = 32;
constexpr std::size_t kTemperatures = 100;
constexpr double kLastHeatShare = 0.01;

class Annealer {
 public:
  Annealer(const Problem& problem, const DeviceBytes& room, const Solution& start, const AnnealOptions& options)
      : problem_(problem),
        evaluator_(problem, room, start),
        random_(options.seed),
        width_(start.stage.size()),
        roomiest_(static_cast<DeviceId>(std::ranges::max_element(room) - room.begin())),
        border_(problem.nodes.size()),
        moving_(problem.nodes.size()),
        best_(start) {
    for (const NodeId node : problem.nodes.ids()) {
      if (foreign_neighbour(node) != kNone<NodeId>) {
        border_.add(node);
      }
    }
    score_ = evaluator_.score();
    scale_ = score_.value / (problem.objective == Objective::kLatency
                                 ? static_cast<double>(std::min(evaluator_.filled_stages(), problem.devices.size()))
                                 : 4);
    stage_price_ = stage_price(problem, start, score_.value);
    byte_price_ = 20 * scale_ / static_cast<double>(std::max<Bytes>(1, *std::ranges::min_element(room)));
    save_if_best();
    if (options.scope == Scope::kOneStage) {
      focus();
    }
  }

  std::optional<Solution> run(std::size_t steps, double heat) {
    for (std::size_t round = 1; round <= kTemperatures; ++round) {
      check_interrupt();
      temperature_ = heat * scale_ * std::pow(kLastHeatShare, static_cast<double>(round) / kTemperatures);
      std::ptrdiff_t balance = 0;
      while (evaluator_.steps() + steps_ < steps * round / kTemperatures) {
        try_something();
        balance += score_.excess > 0 ? 1 : -1;
      }
      // Adjust the penalty for excess memory so that about half of the visited solutions exceed the room.
      byte_price_ *= balance > 0 ? 1.3 : 0.9;
    }
    return best_.solution();
  }

  /// Tries each node in the stage before and after its own, and in a new stage there on the device with the most room.
  std::optional<Solution> sweep(std::size_t steps) {
    for (std::size_t trial = 0; trial < 4 * problem_.nodes.size() && evaluator_.steps() + steps_ < steps; ++trial) {
      begin_trial();
      const auto node = static_cast<NodeId>(trial / 4);
      const std::size_t border = evaluator_.rank(stage_of(node)) + (trial % 2);
      StageId to = kNone<StageId>;
      if (trial % 4 >= 2) {
        if (is_spare(roomiest_)) {
          to = evaluator_.open(border, roomiest_);
        }
      } else if (border > 0 && border < evaluator_.order().size()) {
        to = evaluator_.order()[border + (trial % 2) - 1];
      }
      end_trial(to != kNone<StageId> && gather(node, to) && move(to));
    }
    return best_.solution();
  }

 private:
  std::size_t below(std::size_t count) { return static_cast<std::size_t>((std::uint64_t{random_()} * count) >> 32); }
  NodeId any_node() { return static_cast<NodeId>(first_ + below(width_)); }
  [[nodiscard]] StageId stage_of(NodeId node) const { return evaluator_.solution().stage[node]; }
  [[nodiscard]] DeviceId device_of(StageId stage) const { return evaluator_.solution().device[stage]; }

  /// A random neighbour of the node that is in another stage, or kNone.
  NodeId foreign_neighbour(NodeId node) {
    const std::span<const NodeId> before = problem_.before[node];
    const std::span<const NodeId> after = problem_.after[node];
    const std::size_t count = before.size() + after.size();
    for (std::size_t i = 0, at = below(count); i < count; ++i, ++steps_, at = at + 1 == count ? 0 : at + 1) {
      if (const NodeId other = at < before.size() ? before[at] : after[at - before.size()];
          stage_of(other) != stage_of(node)) {
        return other;
      }
    }
    return kNone<NodeId>;
  }

  void begin_trial() {
    steps_ += 6;
    changed_.clear();
    stages_before_ = evaluator_.filled_stages();
  }

  void try_something() {
    begin_trial();
    const std::size_t choice = below(100);
    if (choice < 4) {
      reorder();
    } else if (choice < 8) {
      end_trial(change_devices());
    } else if (choice < 28) {
      end_trial(carve());
    } else {
      end_trial(shift(/*opens=*/choice < 40));
    }
  }

  /// Keeps a move that could be made and that the temperature allows, and takes any other back.
  void end_trial(bool was_made) {
    if (was_made && accepts()) {
      keep();
    } else {
      evaluator_.undo();
    }
  }

  /// Moves a node at or near a border, with all that must then go too, to a neighbour's stage or to a new one.
  bool shift(bool opens) {
    NodeId node = any_node();
    StageId to = evaluator_.order()[below(evaluator_.order().size())];
    if (!border_.items().empty() && below(32) > 0) {
      const std::size_t at = below(border_.items().size());
      node = border_.items()[at];
      const NodeId other = foreign_neighbour(node);
      if (other == kNone<NodeId> || index(node) < first_ || index(node) >= first_ + width_) {
        border_.remove_at(at);
        return false;
      }
      if (below(8) > 0) {
        to = stage_of(other);
      }
    }
    const bool later = to == stage_of(node) ? below(2) == 0 : evaluator_.rank(to) > evaluator_.rank(stage_of(node));
    node = step_inwards(node, later ? problem_.before : problem_.after);
    if (opens) {
      const DeviceId device = spare_device();
      if (device == kNone<DeviceId> || !problem_.allows(node, device)) {
        return false;
      }
      to = evaluator_.open(evaluator_.rank(stage_of(node)) + (later ? 1 : 0), device);
    }
    return to != stage_of(node) && gather(node, to) && move(to);
  }

  /// Gives a stretch in the middle of a stage to another device.
  bool carve() {
    const NodeId first = any_node();
    const StageId stage = stage_of(first);
    const DeviceId device = spare_device();
    if (device == kNone<DeviceId> || device == device_of(stage) || !problem_.allows(first, device) ||
        problem_.devices[device_of(stage)].one_stage) {
      return false;
    }
    const auto split_off = [&](NodeId node, DeviceId target) {
      const StageId to = evaluator_.open(evaluator_.rank(stage) + 1, target);
      return gather(node, to) && move(to);
    };
    // Splitting a stage is slow, so estimate the stretch's gain first, and seldom try one that would lose time.
    const auto bytes_of = [&](NodeId node) {
      const std::span<const TensorId> tensors = problem_.touched[node];
      const auto made = std::ranges::find(tensors, node, [&](TensorId id) { return problem_.tensors[id].maker; });
      return made == tensors.end() ? 0 : problem_.tensors[*made].bytes;
    };
    const LinkCost& link_cost = problem_.link_cost(device_of(stage), device);
    Seconds gain = problem_.before[first].empty() ? 0 : -link_cost.time(bytes_of(problem_.before[first].back()));
    std::pair<Seconds, NodeId> best{-kForever, first};
    NodeId node = first;
    for (std::size_t left = kLongestStretch; left > 0 && stage_of(node) == stage; --left, steps_ += 3) {
      gain += problem_.time(node, device_of(stage)) - problem_.time(node, device);
      if (problem_.after[node].empty()) {
        break;
      }
      const NodeId next = problem_.after[node][below(problem_.after[node].size())];
      best = std::max(best, {gain - link_cost.time(bytes_of(node)), next});
      node = next;
      if (problem_.before[next].size() > 1 && below(4) > 0) {
        left = 1;
      }
    }
    const NodeId rest = best.second;
    return rest != first && (best.first > 0 || below(16) == 0) &&
           (stage_of(rest) != stage || split_off(rest, device_of(stage))) && split_off(first, device);
  }

  /// Narrows the search to a stage and its surroundings. It may first give the whole stage to the device with the
  /// most room, whatever that costs, so that the search has to cut that part anew.
  void focus() {
    const StageId stage = stage_of(any_node());
    std::size_t first = problem_.nodes.size();
    std::size_t last = 0;
    for (const NodeId node : problem_.nodes.ids()) {
      if (stage_of(node) == stage) {
        first = std::min(first, index(node));
        last = index(node);
      }
    }
    const std::size_t margin = 4 + below(1 + (problem_.nodes.size() / 10));
    first_ = first - std::min(first, margin);
    width_ = std::min(last + margin, problem_.nodes.size()) - first_;
    if (below(2) == 0 && is_spare(roomiest_) && rehouse(stage, roomiest_) && groups_hold()) {
      score_ = evaluator_.score();
      keep();
    } else {
      evaluator_.undo();
    }
  }

  [[nodiscard]] bool is_spare(DeviceId device) const {
    return !problem_.devices[device].one_stage || evaluator_.nodes_on(device) == 0;
  }

  /// Walks a few random edges into the node's stage, so that one move can carry a border past costly cuts.
  NodeId step_inwards(NodeId node, const Rows<NodeId, NodeId>& edges) {
    for (std::size_t left = below(std::size_t{1} << below(6)); left > 0 && !edges[node].empty(); --left, ++steps_) {
      const NodeId next = edges[node][below(edges[node].size())];
      if (stage_of(next) == stage_of(node)) {
        node = next;
      }
    }
    return node;
  }

  /// Fills `moving_` with the node, those it would overtake, and those that must share its device. False if too many.
  bool gather(NodeId first, StageId to) {
    moving_.clear();
    moving_.add(first);
    const std::size_t rank = evaluator_.rank(to);
    for (std::size_t i = 0; i < moving_.items().size(); ++i) {
      const NodeId node = moving_.items()[i];
      const auto take = [&](std::span<const NodeId> nodes, const auto& must_go) {
        for (const NodeId other : nodes) {
          if (must_go(stage_of(other))) {
            moving_.add(other);
          }
        }
        steps_ += 1 + nodes.size();
      };
      if (evaluator_.rank(stage_of(node)) < rank) {
        take(problem_.after[node], [&](StageId stage) { return evaluator_.rank(stage) < rank; });
      } else {
        take(problem_.before[node], [&](StageId stage) { return evaluator_.rank(stage) > rank; });
      }
      if (const GroupId group = problem_.nodes[node].group; group != kNone<GroupId>) {
        take(problem_.groups[group], [&](StageId stage) { return device_of(stage) != device_of(to); });
      }
      if (moving_.items().size() > kMostMoved) {
        return false;
      }
    }
    return true;
  }

  DeviceId spare_device() {
    const std::size_t count = problem_.devices.size();
    for (std::size_t i = 0, at = below(count); i < count; ++i, at = (at + 1) % count) {
      const auto device = static_cast<DeviceId>(at);
      if (is_spare(device)) {
        return device;
      }
    }
    return kNone<DeviceId>;
  }

  /// Gives a stage another device, or lets two stages exchange theirs.
  bool change_devices() {
    if (below(problem_.nodes.size()) > 16) {  // This move visits every node, so make it rarely on a large graph.
      return false;
    }
    const StageId first = evaluator_.order()[below(evaluator_.order().size())];
    const StageId second = evaluator_.order()[below(evaluator_.order().size())];
    if (below(2) == 0) {
      const DeviceId device = spare_device();
      return device != kNone<DeviceId> && rehouse(first, device) && groups_hold();
    }
    return rehouse(first, device_of(second)) && rehouse(second, device_of(first)) && groups_hold();
  }

  bool rehouse(StageId stage, DeviceId device) {
    if (device == device_of(stage)) {
      return false;
    }
    moving_.clear();
    for (const NodeId node : problem_.nodes.ids()) {
      if (stage_of(node) == stage) {
        moving_.add(node);
      }
    }
    steps_ += problem_.nodes.size() / 4;
    return move(evaluator_.open(evaluator_.rank(stage), device));
  }

  void reorder() {
    if (const std::size_t rank = below(evaluator_.order().size()); rank > 0 && evaluator_.swap_stages(rank - 1)) {
      if (accepts()) {
        keep();
      } else {
        evaluator_.swap_stages(rank - 1);
      }
    }
  }

  bool move(StageId to) {
    const std::vector<NodeId>& nodes = moving_.items();
    if (!std::ranges::all_of(nodes, [&](NodeId node) { return problem_.allows(node, device_of(to)); })) {
      return false;
    }
    evaluator_.move(nodes, to);
    changed_.insert(changed_.end(), nodes.begin(), nodes.end());
    return true;
  }

  bool groups_hold() {
    return problem_.groups.size() == 0 || std::ranges::all_of(changed_, [&](NodeId node) {
             const GroupId group = problem_.nodes[node].group;
             return group == kNone<GroupId> || std::ranges::all_of(problem_.groups[group], [&](NodeId other) {
                      ++steps_;
                      return device_of(stage_of(other)) == device_of(stage_of(node));
                    });
           });
  }

  bool accepts() {
    const IncrementalEvaluator::Score score = evaluator_.score();
    const double rise =
        score.smooth - score_.smooth + (byte_price_ * static_cast<double>(score.excess - score_.excess)) +
        (stage_price_ * (static_cast<double>(evaluator_.filled_stages()) - static_cast<double>(stages_before_)));
    if (rise > 0 && (rise > 20 * temperature_ || random_() > std::exp(-rise / temperature_) * std::mt19937::max())) {
      return false;
    }
    score_ = score;
    return true;
  }

  void keep() {
    evaluator_.keep();
    for (const NodeId node : changed_) {
      best_.note_move(node);
      border_.add(node);
      for (const NodeId other : problem_.before[node]) {
        border_.add(other);
      }
      for (const NodeId other : problem_.after[node]) {
        border_.add(other);
      }
    }
    save_if_best();
  }

  void save_if_best() {
    const Seconds value = score_.value + (stage_price_ * static_cast<double>(evaluator_.filled_stages()));
    if (score_.excess == 0 && is_better(value, best_.value())) {
      best_.save(evaluator_, value);
      steps_ += evaluator_.order().size() / 8;
    }
  }

  const Problem& problem_;
  IncrementalEvaluator evaluator_;
  std::mt19937 random_;
  std::size_t first_ = 0;  ///< Moves start at the `width_` nodes from this one on.
  std::size_t width_;
  DeviceId roomiest_;
  std::size_t steps_ = 0;
  NodeBag border_;  ///< Every node with a neighbour in another stage, and some that had one.
  NodeBag moving_;
  std::vector<NodeId> changed_;
  std::size_t stages_before_ = 0;

  IncrementalEvaluator::Score score_;
  Seconds scale_ = 0;
  Seconds temperature_ = 0;
  Seconds stage_price_ = 0;
  Seconds byte_price_ = 0;

  Snapshot best_;
};

}  // namespace

// The price is higher for throughput: a pipeline that returns to a device has idle gaps that the objective omits.
Seconds stage_price(const Problem& problem, const Solution& solution, Seconds value) {
  const double share = problem.objective == Objective::kThroughput ? 0.05 : 1e-4;
  return problem.limits_stages() ? 0 : share * value / static_cast<double>(solution.device.size());
}

std::optional<Solution> anneal(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               const AnnealOptions& options) {
  Annealer annealer(problem, room, start, options);
  return options.scope == Scope::kEachNode ? annealer.sweep(options.steps) : annealer.run(options.steps, options.heat);
}

}  // namespace cleave
