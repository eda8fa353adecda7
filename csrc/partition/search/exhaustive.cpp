#include <algorithm>

#include "cost/evaluate.h"
#include "cost/staging.h"
#include "partition/search/search.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// Places one node at each level of a depth-first search. Placing more nodes never lowers the objective or the memory,
/// so a partial solution that is no better than the best complete one is pruned.
class BranchAndBound {
 public:
  BranchAndBound(const Problem& problem, Seconds known, const std::function<bool(const Solution&)>& accepts,
                 std::size_t steps)
      : problem_(problem),
        accepts_(accepts),
        capacities_(problem.capacities()),
        kinds_(device_kinds(problem, capacities_)),
        steps_left_(static_cast<std::ptrdiff_t>(steps)),
        best_(known),
        labels_(problem.nodes.size(), kNone<DeviceId>),
        counts_(problem.devices.size()),
        memory_(problem.devices.size(), MemoryEstimate(problem, &Problem::Node::least)),
        partial_{IdVector<NodeId, StageId>(problem.nodes.size(), kNone<StageId>), {}},
        rest_(problem.nodes.size() + 1) {
    result_.bound = known;
    for (std::size_t at = problem.nodes.size(); problem.is_serial() && at-- > 0;) {
      const auto node = static_cast<NodeId>(at);
      rest_[at] = rest_[at + 1] + problem.time(node, problem.fastest(node));
    }
  }

  ExactResult run() && {
    if (problem_.is_serial() || problem_.objective == Objective::kThroughput) {
      for (const DeviceId id : problem_.devices.ids()) {
        partial_.device.add(id);
      }
      choose_devices(0);
    } else {
      choose_stages(0, NodeId{});
    }
    if (steps_left_ < 0) {
      result_.bound = 0;
    }
    return std::move(result_);
  }

 private:
  /// Branches on devices only, for problems whose objective does not depend on how nodes are grouped into stages.
  void choose_devices(std::size_t placed) {
    if (placed == problem_.nodes.size()) {
      if (!consider(stages_for(problem_, labels_)) && !problem_.limits_stages()) {
        consider(stages_along(topological_order(problem_, 0), labels_));
      }
      return;
    }
    const auto node = static_cast<NodeId>(placed);
    for_each_device(node, [&](DeviceId device) {
      partial_.stage[node] = static_cast<StageId>(device);
      if (problem_.limits_stages() ? is_promising(stages_for(problem_, labels_), 0)
                                   : is_promising(partial_, rest_[placed + 1])) {
        choose_devices(placed + 1);
      }
    });
    partial_.stage[node] = kNone<StageId>;
  }

  /// Builds the stages in the order in which they run, each with its nodes in the order of their ids.
  void choose_stages(std::size_t placed, NodeId last) {
    if (placed == problem_.nodes.size()) {
      consider(partial_);
      return;
    }
    for (const NodeId node : problem_.nodes.ids()) {
      if (is_placed(node) || !std::ranges::all_of(problem_.before[node], [&](NodeId n) { return is_placed(n); })) {
        continue;
      }
      for_each_device(node, [&](DeviceId device) {
        const auto try_stage = [&](StageId stage) {
          partial_.stage[node] = stage;
          if (is_promising(partial_, 0)) {
            choose_stages(placed + 1, node);
          }
        };
        if (placed > 0 && node > last && labels_[last] == device) {
          try_stage(partial_.stage[last]);
        }
        try_stage(partial_.device.add(device));
        partial_.device.remove_last();
      });
      partial_.stage[node] = kNone<StageId>;
    }
  }

  [[nodiscard]] bool is_placed(NodeId node) const { return labels_[node] != kNone<DeviceId>; }

  /// Labels the node with each device in turn. Of the unused devices of one kind, the first stands for all.
  template <class Visit>
  void for_each_device(NodeId node, const Visit& visit) {
    DeviceId forced = kNone<DeviceId>;
    if (const GroupId group = problem_.nodes[node].group; group != kNone<GroupId>) {
      for (const NodeId other : problem_.groups[group]) {
        forced = std::min(forced, labels_[other]);
      }
    }
    for (const std::vector<DeviceId>& kind : kinds_) {
      for (std::size_t i = 0; i < kind.size() && (i == 0 || counts_[kind[i - 1]] > 0) && steps_left_ >= 0; ++i) {
        const DeviceId device = kind[i];
        if ((forced == kNone<DeviceId> || forced == device) &&
            memory_[device].try_add(node, device, capacities_[device])) {
          labels_[node] = device;
          ++counts_[device];
          visit(device);
          --counts_[device];
          memory_[device].remove(node);
        }
      }
    }
    labels_[node] = kNone<DeviceId>;
  }

  bool is_promising(const Solution& partial, Seconds rest) {
    steps_left_ -= static_cast<std::ptrdiff_t>(16 + problem_.nodes.size() + problem_.readers.total());
    return keeps_to_one_stage(problem_, partial) && is_better(value_of(problem_, partial) + rest, best_);
  }

  bool consider(const Solution& solution) {
    check_interrupt();
    steps_left_ -= static_cast<std::ptrdiff_t>(8 * (16 + problem_.nodes.size()));
    const Seconds value = value_of(problem_, solution);
    result_.bound = std::min(result_.bound, value);
    if (!accepts_(solution)) {
      return false;
    }
    best_ = value;
    result_.better = solution;
    return true;
  }

  const Problem& problem_;
  const std::function<bool(const Solution&)>& accepts_;
  DeviceBytes capacities_;
  DeviceKinds kinds_;
  std::ptrdiff_t steps_left_;
  Seconds best_;
  ExactResult result_;
  NodeLabels labels_;
  IdVector<DeviceId, std::size_t> counts_;
  IdVector<DeviceId, MemoryEstimate> memory_;
  Solution partial_;
  std::vector<Seconds> rest_;  ///< A lower bound on the time that the nodes from each index on will add.
};

}  // namespace

ExactResult branch_and_bound(const Problem& problem, Seconds known, const std::function<bool(const Solution&)>& accepts,
                             std::size_t steps) {
  return BranchAndBound(problem, known, accepts, steps).run();
}

}  // namespace cleave
