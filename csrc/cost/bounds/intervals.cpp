#include <algorithm>
#include <queue>

#include "cost/bounds/bounds.h"
#include "cost/bounds/stage_cost.h"
#include "cost/interval_sums.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kLongestPath = 1200;
constexpr std::size_t kMostKinds = 8;

/// For each interval of a path, the cost of the nodes and transfers that its stage cannot avoid.
class Unavoidable {
 public:
  Unavoidable(const Problem& problem, const IdVector<NodeId, PathPosition>& positions, std::size_t length,
              DeviceId device)
      : length_(length),
        capacity_(static_cast<double>(problem.devices[device].capacity)),
        time_(length),
        size_(length) {
    for (const NodeId node : problem.nodes.ids()) {
      const PathPosition at = nearest_of_group(problem, positions, node);
      time_.add(0, at.follows + 1, at.precedes, length, problem.time(node, device));
      size_.add(0, at.follows + 1, at.precedes, length, static_cast<double>(problem.nodes[node].least.size));
    }
    const LinkCost link_cost = problem.cheapest_link(device);
    for (const TensorId id : problem.tensors.ids()) {
      if (const Problem::Tensor& tensor = problem.tensors[id]; tensor.maker != kNone<NodeId>) {
        std::vector<PathPosition> readers;
        for (const NodeId reader : problem.readers[id]) {
          if (reader > tensor.maker) {
            readers.push_back(positions[reader]);
          }
        }
        add_tensor(positions[tensor.maker], std::move(readers), tensor.time(link_cost),
                   problem.devices[device].send_per_byte * tensor.bytes);
      }
    }
    time_.finish();
    size_.finish();
  }

  Seconds operator()(std::size_t first, std::size_t last) const {
    return size_(first, last) > capacity_ ? kForever : time_(first, last);
  }

 private:
  static PathPosition nearest_of_group(const Problem& problem, const IdVector<NodeId, PathPosition>& positions,
                                       NodeId node) {
    const GroupId group = problem.nodes[node].group;
    const auto width = [&](NodeId each) { return positions[each].precedes - positions[each].follows; };
    return positions[group == kNone<GroupId> ? node : std::ranges::min(problem.groups[group], {}, width)];
  }

  void add_tensor(PathPosition maker, std::vector<PathPosition> readers, Seconds enters, Seconds leaves) {
    if (readers.empty()) {
      return;
    }
    std::ranges::sort(readers, std::greater{}, &PathPosition::follows);
    time_.add(0, maker.follows + 1, maker.precedes, std::max(readers.front().follows, 0), leaves);
    int nearest = static_cast<int>(length_);
    for (std::size_t i = 0; i < readers.size(); ++i) {
      nearest = std::min(nearest, readers[i].precedes);
      const int past = std::max(maker.precedes, i + 1 < readers.size() ? readers[i + 1].follows : -1);
      time_.add(past + 1, readers[i].follows + 1, nearest, length_, enters);
    }
  }

  std::size_t length_;
  double capacity_;
  IntervalSums time_;
  IntervalSums size_;
};

/// Finds the cheapest way to cut a path into intervals, by A* with the unavoidable costs as its heuristic. Only an
/// interval that they cannot rule out is priced by a minimum cut. Stopping early still gives a valid bound.
class IntervalSearch {
 public:
  IntervalSearch(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path)
      : problem_(problem), path_(path), positions_(path_positions(problem, path)), rest_(path.size() + 1, kForever) {
    for (const std::vector<DeviceId>& kind : kinds) {
      if (!problem.devices[kind.front()].one_stage) {
        returning_.push_back(kind.front());
      } else {
        staged_.emplace_back(kind.front(), Unavoidable(problem, positions_, path.size(), kind.front()));
      }
    }
    rest_.back() = 0;
    for (std::size_t first = path.size(); first-- > 0;) {
      for_each_interval(first, [&](std::size_t past, DeviceId /*device*/, Seconds cost) {
        rest_[first] = std::min(rest_[first], cost + rest_[past]);
      });
    }
  }

  Seconds run(Seconds known, std::size_t budget) {
    StageCost stage_cost(problem_, positions_, path_.size());
    std::vector<Seconds> reached(path_.size() + 1, kForever);
    std::priority_queue<Way, std::vector<Way>, std::greater<>> ways;
    ways.push({rest_[0], 0, 0, kNone<DeviceId>});
    for (std::size_t steps = 0; !ways.empty() && ways.top().total < known; ++steps) {
      const Way way = ways.top();
      ways.pop();
      if (steps > budget || (way.past == path_.size() && way.unsettled == kNone<DeviceId>)) {
        return way.total;
      }
      if (reached[way.past] < kForever) {
        continue;
      }
      if (way.unsettled != kNone<DeviceId>) {
        const Seconds cost =
            stage_cost.least(static_cast<int>(way.first), static_cast<int>(way.past - 1), way.unsettled, steps);
        ways.push({std::max(way.total, reached[way.first] + cost + rest_[way.past]), 0, way.past, kNone<DeviceId>});
        continue;
      }
      check_interrupt();
      reached[way.past] = way.total - rest_[way.past];
      for_each_interval(way.past, [&](std::size_t past, DeviceId device, Seconds cost) {
        if (const Seconds total = reached[way.past] + cost + rest_[past]; total < known) {
          ways.push({total, way.past, past, problem_.devices[device].one_stage ? device : kNone<DeviceId>});
        }
      });
    }
    return known;
  }

 private:
  struct Way {
    Seconds total;
    std::size_t first;
    std::size_t past;
    DeviceId unsettled;  ///< The device of the last interval, if `total` has only its unavoidable cost.
    auto operator<=>(const Way&) const = default;
  };

  template <class Visit>
  void for_each_interval(std::size_t first, const Visit& visit) const {
    for (const DeviceId device : returning_) {
      if (first < path_.size() && problem_.allows(path_[first], device)) {
        visit(first + 1, device, problem_.time(path_[first], device));
      }
    }
    for (const auto& [device, unavoidable] : staged_) {
      for (std::size_t last = first; last < path_.size() && unavoidable(first, last) < kForever; ++last) {
        visit(last + 1, device, unavoidable(first, last));
      }
    }
  }

  const Problem& problem_;
  const std::vector<NodeId>& path_;
  IdVector<NodeId, PathPosition> positions_;
  std::vector<DeviceId> returning_;  ///< The kinds that may run many stages. Each node there counts by itself.
  std::vector<std::pair<DeviceId, Unavoidable>> staged_;
  std::vector<Seconds> rest_;  ///< The unavoidable cost from each position to the end of the path.
};

}  // namespace

Seconds interval_bound(const Problem& problem, const DeviceKinds& kinds, const std::vector<NodeId>& path, Seconds known,
                       std::size_t steps) {
  if (kinds.size() > kMostKinds) {
    return 0;
  }
  // The argument holds for any nodes that follow one another, so a long path is thinned out.
  std::vector<NodeId> kept;
  for (std::size_t at = 0; at < path.size(); at += (path.size() + kLongestPath - 1) / kLongestPath) {
    kept.push_back(path[at]);
  }
  return IntervalSearch(problem, kinds, kept).run(known, steps);
}

}  // namespace cleave
