#include <algorithm>
#include <cmath>
#include <random>

#include "cost/edge_traffic.h"
#include "cost/evaluate.h"
#include "cost/memory_estimate.h"
#include "cost/staging.h"
#include "partition/fx/fx.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostNodesToAnneal = 2000;
constexpr std::size_t kTrialsPerRun = 3000;

/// Anneals the nodes' devices, with each node a partition of its own.
class Relabeller {
 public:
  Relabeller(const Problem& problem, const DeviceBytes& room, const NodeLabels& start, DeviceId overflow)
      : problem_(problem),
        room_(room),
        overflow_(overflow),
        labels_(start),
        best_(start),
        estimates_(room.size(), MemoryEstimate(problem)),
        done_(start.size()),
        inputs_(start.size(),
                [&](const auto& add) {
                  for (const NodeId node : start.ids()) {
                    for (const NodeId from : problem.before[node]) {
                      add(node, Input{from, edge_traffic(problem, from, node)});
                    }
                  }
                }),
        best_cost_(critical_path()) {
    for (const NodeId node : start.ids()) {
      estimates_[start[node]].add(node);
    }
  }

  /// The best labels that fit, or else those of the start.
  NodeLabels run(std::size_t steps) && {
    const std::size_t trials = steps / (16 + labels_.size() + inputs_.total());
    const std::size_t length = std::min(trials, kTrialsPerRun);
    const double byte_price = 4 * best_cost_ / static_cast<double>(std::max<Bytes>(1, std::ranges::min(room_)));
    const Seconds scale = best_cost_;
    Seconds energy = scale + (byte_price * static_cast<double>(excess()));
    best_cost_ = excess() > 0 ? kForever : scale;
    for (std::size_t trial = 0; trial < trials; ++trial) {
      check_interrupt();
      if (!propose()) {
        undo();
        continue;
      }
      const Bytes over = excess();
      const double heat =
          0.1 * scale * std::pow(0.02, static_cast<double>(trial % length) / static_cast<double>(length));
      const Seconds limit = energy - (heat * std::log((1.0 + static_cast<double>(random_())) / 0x1p32));
      const Seconds penalty = byte_price * static_cast<double>(over);
      const Seconds cost = penalty > limit ? kForever : critical_path();
      if (cost + penalty > limit) {
        undo();
        continue;
      }
      energy = cost + penalty;
      moved_.clear();
      if (over == 0 && is_better(cost, best_cost_)) {
        best_cost_ = cost;
        best_ = labels_;
      }
    }
    return std::move(best_);
  }

 private:
  struct Input {
    NodeId from;
    EdgeTraffic tensors;
  };

  [[nodiscard]] Bytes excess() const {
    Bytes sum = 0;
    for (const DeviceId id : room_.ids()) {
      sum += std::max<Bytes>(0, estimates_[id].bytes() - room_[id]);
    }
    return sum;
  }

  Seconds critical_path() {
    Seconds last = 0;
    for (const NodeId node : labels_.ids()) {
      Seconds start = 0;
      for (const Input& in : inputs_[node]) {
        const LinkCost& link_cost = problem_.link_cost(labels_[in.from], labels_[node]);
        const bool crosses = labels_[in.from] != labels_[node];
        start = std::max(start, done_[in.from] + (crosses ? in.tensors.time(link_cost) : 0));
      }
      done_[node] = start + problem_.time(node, labels_[node]);
      last = std::max(last, done_[node]);
    }
    return last;
  }

  /// Sends a few nodes along a path to another device, and perhaps some back.
  bool propose() {
    const auto any_node = [&] { return static_cast<NodeId>(random_() % labels_.size()); };
    const NodeId node = any_node();
    const NodeId other = any_node();
    const DeviceId home = labels_[node];
    const bool swaps = random_() % 2 == 0;
    const DeviceId device = swaps ? labels_[other] : static_cast<DeviceId>(random_() % room_.size());
    return device != home && send_path(node, device) && (!swaps || send_path(other, home));
  }

  bool send_path(NodeId node, DeviceId device) {
    const Rows<NodeId, NodeId>& edges = random_() % 2 == 0 ? problem_.before : problem_.after;
    for (std::size_t left = 1 + (random_() % (1U << (random_() % 4))); left > 0; --left) {
      if (labels_[node] != device) {
        if (!problem_.allows(node, device) || device == overflow_ || problem_.nodes[node].group != kNone<GroupId>) {
          return false;
        }
        moved_.emplace_back(node, labels_[node]);
        relabel(node, device);
      }
      if (!edges[node].empty()) {
        node = edges[node][random_() % edges[node].size()];
      }
    }
    return true;
  }

  void relabel(NodeId node, DeviceId device) {
    estimates_[labels_[node]].remove(node);
    labels_[node] = device;
    estimates_[device].add(node);
  }

  void undo() {
    for (; !moved_.empty(); moved_.pop_back()) {
      relabel(moved_.back().first, moved_.back().second);
    }
  }

  const Problem& problem_;
  const DeviceBytes& room_;
  DeviceId overflow_;
  NodeLabels labels_;
  NodeLabels best_;
  IdVector<DeviceId, MemoryEstimate> estimates_;
  IdVector<NodeId, Seconds> done_;
  Rows<NodeId, Input> inputs_;
  Seconds best_cost_;
  std::vector<std::pair<NodeId, DeviceId>> moved_;
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): plans are deterministic.
};

/// Lets each node join the last partition on its device, unless the critical path would grow.
Solution merged_freely(const Problem& problem, Solution solution, Seconds cost) {
  IdVector<DeviceId, NodeId> last(problem.devices.size(), kNone<NodeId>);
  for (const NodeId node : problem.nodes.ids()) {
    if (const NodeId previous = std::exchange(last[solution.device_of(node)], node); previous != kNone<NodeId>) {
      Solution trial = solution;
      trial.stage[node] = trial.stage[previous];
      if (auto ordered = in_running_order(problem, std::move(trial));
          ordered && !is_better(cost, dataflow_latency(problem, *ordered))) {
        solution = *std::move(ordered);
      }
    }
  }
  return solution;
}

}  // namespace

Solution anneal_dataflow(const Problem& problem, const DeviceBytes& room, Solution solution, DeviceId overflow,
                         std::size_t steps) {
  if (problem.time_model != TimeModel::kDataflow || problem.nodes.size() < 2 ||
      problem.nodes.size() > kMostNodesToAnneal) {
    return solution;
  }
  Solution apart;
  for (const DeviceId device : Relabeller(problem, room, solution.labels(), overflow).run(steps)) {
    apart.stage.add(apart.device.add(device));
  }
  const Seconds cost = dataflow_latency(problem, apart);
  const bool keeps = fits(memory_of(problem, solution, &Problem::Node::load), room) &&
                     !is_better(cost, dataflow_latency(problem, solution));
  return keeps ? solution : merged_freely(problem, std::move(apart), cost);
}

}  // namespace cleave
