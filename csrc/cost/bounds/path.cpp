#include <algorithm>
#include <array>
#include <deque>

#include "cost/bounds/bounds.h"
#include "cost/edge_traffic.h"

namespace cleave {
namespace {

Seconds least_time(const Problem& problem, const DeviceKinds& kinds, NodeId node) {
  Seconds least = kForever;
  for (const std::vector<DeviceId>& kind : kinds) {
    if (problem.allows(node, kind.front())) {
      least = std::min(least, problem.time(node, kind.front()));
    }
  }
  return least;
}

std::vector<NodeId> longest_path(const Problem& problem, const IdVector<NodeId, double>& weight) {
  IdVector<NodeId, double> length(weight.size());
  IdVector<NodeId, NodeId> previous(weight.size(), kNone<NodeId>);
  NodeId last{};
  for (const NodeId node : weight.ids()) {
    for (const NodeId earlier : problem.before[node]) {
      if (length[earlier] >= length[node]) {
        length[node] = length[earlier];
        previous[node] = earlier;
      }
    }
    length[node] += weight[node];
    if (length[node] >= length[last]) {
      last = node;
    }
  }
  std::vector<NodeId> path;
  for (; last != kNone<NodeId>; last = previous[last]) {
    path.push_back(last);
  }
  std::ranges::reverse(path);
  return path;
}

/// For one kind of device, the least cost of the path so far if its last run of nodes is on one such device.
class Runs {
 public:
  explicit Runs(Bytes capacity) : capacity_(capacity) {}

  /// Appends the path's next node and returns that cost. `start` is the cost of beginning a new run at this node.
  Seconds advance(Seconds start, Seconds time, const Load& load, bool allowed) {
    if (!allowed) {
      starts_.clear();
      return kForever;
    }
    while (!starts_.empty() && starts_.back().cost >= start - time_) {
      starts_.pop_back();
    }
    starts_.push_back({start - time_, size_});
    time_ += time;
    size_ += load.size;
    while (!starts_.empty() && size_ - starts_.front().size + load.working > capacity_) {
      starts_.pop_front();
    }
    return starts_.empty() ? kForever : starts_.front().cost + time_;
  }

 private:
  struct Start {
    Seconds cost;  ///< The cost of starting a run here, minus the time of all earlier nodes.
    Bytes size;    ///< The total size of all earlier nodes.
  };

  Bytes capacity_;
  Seconds time_ = 0;
  Bytes size_ = 0;
  std::deque<Start> starts_;  ///< A sliding-window minimum: costs rise from front to back.
};

}  // namespace

std::vector<std::vector<NodeId>> long_paths(const Problem& problem, const DeviceKinds& kinds) {
  if (problem.nodes.size() == 0) {
    return {};
  }
  IdVector<NodeId, double> time;
  IdVector<NodeId, double> size;
  for (const NodeId node : problem.nodes.ids()) {
    time.add(least_time(problem, kinds, node));
    size.add(static_cast<double>(problem.nodes[node].least.size));
  }
  IdVector<NodeId, double> bytes(time.size());
  for (const Problem::Tensor& tensor : problem.tensors) {
    if (tensor.maker != kNone<NodeId>) {
      bytes[tensor.maker] += tensor.bytes;
    }
  }
  IdVector<NodeId, double> mixed(time.size());
  for (const IdVector<NodeId, double>* part : {&time, &size, &bytes}) {
    const double all = std::accumulate(part->begin(), part->end(), 0.0);
    for (const NodeId node : mixed.ids()) {
      mixed[node] += all > 0 ? (*part)[node] / all : 0;
    }
  }
  std::vector<std::vector<NodeId>> paths;
  for (const IdVector<NodeId, double>* weight : {&mixed, &time, &size}) {
    if (std::vector<NodeId> path = longest_path(problem, *weight); std::ranges::count(paths, path) == 0) {
      paths.push_back(std::move(path));
    }
  }
  return paths;
}

Seconds path_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path) {
  std::vector<Runs> runs;
  std::vector<LinkCost> link_costs;
  for (const std::vector<DeviceId>& kind : kinds) {
    runs.emplace_back(problem.devices[kind.front()].capacity);
    link_costs.push_back(problem.cheapest_link(kind.front()));
  }
  std::vector<Seconds> ends(kinds.size(), 0);
  for (std::size_t at = 0; at < path.size(); ++at) {
    const EdgeTraffic in = at == 0 ? EdgeTraffic() : edge_traffic(problem, path[at - 1], path[at]);
    std::array<std::pair<Seconds, std::size_t>, 2> leave{{{kForever, 0}, {kForever, 0}}};  // The two cheapest kinds.
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      leave[1] =
          std::min(leave[1], {ends[kind] + (problem.devices[kinds[kind].front()].send_per_byte * in.bytes), kind});
      std::ranges::sort(leave);
    }
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      const DeviceId device = kinds[kind].front();
      const Seconds from = at == 0 ? 0 : leave[leave[0].second == kind && kinds[kind].size() == 1 ? 1 : 0].first;
      ends[kind] = runs[kind].advance(from + in.time(link_costs[kind]), problem.time(path[at], device),
                                      problem.nodes[path[at]].least, problem.allows(path[at], device));
    }
  }
  Seconds beside = 0;
  for (const NodeId node : problem.nodes.ids()) {
    if (problem.is_serial() && !std::ranges::binary_search(path, node)) {
      beside += least_time(problem, kinds, node);
    }
  }
  return std::ranges::min(ends) + beside;
}

}  // namespace cleave
