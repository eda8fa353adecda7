#include "cost/bounds/stage_cost.h"

#include <algorithm>
#include <ranges>

namespace cleave {
namespace {

constexpr int kMostPrices = 5;

}  // namespace

IdVector<NodeId, PathPosition> path_positions(const Problem& problem, const std::vector<NodeId>& path) {
  IdVector<NodeId, PathPosition> positions(problem.nodes.size(), {-1, static_cast<int>(path.size())});
  for (std::size_t at = 0; at < path.size(); ++at) {
    positions[path[at]] = {static_cast<int>(at), static_cast<int>(at)};
  }
  for (const NodeId node : positions.ids()) {
    for (const NodeId earlier : problem.before[node]) {
      positions[node].follows = std::max(positions[node].follows, positions[earlier].follows);
    }
  }
  for (std::size_t i = positions.size(); i-- > 0;) {
    const auto node = static_cast<NodeId>(i);
    for (const NodeId later : problem.after[node]) {
      positions[node].precedes = std::min(positions[node].precedes, positions[later].precedes);
    }
  }
  return positions;
}

StageCost::StageCost(const Problem& problem, const IdVector<NodeId, PathPosition>& positions, std::size_t length)
    : problem_(problem),
      positions_(positions),
      by_precedes_(length + 1,
                   [&](const auto& add) {
                     for (const NodeId node : positions.ids()) {
                       add(static_cast<std::size_t>(positions[node].precedes), node);
                     }
                   }),
      vertices_(problem.nodes.size()),
      added_(problem.tensors.size()) {}

std::span<const NodeId> StageCost::with_group(const NodeId& node) const {
  const GroupId group = problem_.nodes[node].group;
  return group == kNone<GroupId> ? std::span(&node, 1) : problem_.groups[group];
}

bool StageCost::is_barred(NodeId node) const {
  return std::ranges::any_of(with_group(node), [&](NodeId each) {
    return positions_[each].precedes < first_ || positions_[each].follows > last_ || !problem_.allows(each, device_);
  });
}

MinCut::Vertex StageCost::vertex(NodeId node) {
  if (vertices_[node].first != round_) {
    const MinCut::Vertex made = is_barred(node) ? MinCut::kSink : network_.add_vertex();
    for (const NodeId each : with_group(node)) {
      vertices_[each] = {round_, made};
      if (made != MinCut::kSink) {
        members_.push_back(each);
      }
    }
  }
  return vertices_[node].second;
}

void StageCost::add_tensor(TensorId id) {
  const Problem::Tensor& tensor = problem_.tensors[id];
  if (std::exchange(added_[id], round_) == round_ || tensor.maker == kNone<NodeId>) {
    return;
  }
  const MinCut::Vertex maker = vertex(tensor.maker);
  network_.add_tensor(maker, problem_.readers[id] | std::views::transform([&](NodeId node) { return vertex(node); }),
                      tensor.time(link_cost_), problem_.devices[device_].send_per_byte * tensor.bytes);
}

/// Whatever lies between a node of the stage and its part of the path is in the stage too.
void StageCost::add_convexity(NodeId node) {
  for (const NodeId later : problem_.after[node]) {
    if (positions_[later].precedes <= last_) {
      network_.add_edge(vertex(node), vertex(later), kForever);
    }
  }
  for (const NodeId earlier : problem_.before[node]) {
    if (positions_[earlier].follows >= first_) {
      network_.add_edge(vertex(node), vertex(earlier), kForever);
    }
  }
}

StageCost::Cut StageCost::cut_at(double byte_price, std::size_t& steps) {
  ++round_;
  network_.clear();
  members_.clear();
  for (int at = first_; at <= last_; ++at) {
    for (const NodeId node : by_precedes_[static_cast<std::size_t>(at)]) {
      if (positions_[node].follows >= first_ && vertices_[node].first != round_) {
        if (is_barred(node)) {
          return {kForever, 0};
        }
        for (const NodeId each : with_group(node)) {
          vertices_[each] = {round_, MinCut::kSource};
          members_.push_back(each);
        }
      }
    }
  }
  // Only nodes connected to the stage's own can lower the cost. `vertex` appends them to `members_` during the loop.
  for (std::size_t done = 0; done < members_.size();) {
    const NodeId node = members_[done++];
    const auto size = static_cast<double>(problem_.nodes[node].least.size);
    network_.add_edge(vertex(node), MinCut::kSink, problem_.time(node, device_) + (byte_price * size));
    for (const TensorId tensor : problem_.touched[node]) {
      add_tensor(tensor);
    }
    add_convexity(node);
    steps += 4 * (1 + problem_.touched[node].size());
  }
  const auto capacity = static_cast<double>(problem_.devices[device_].capacity);
  Cut cut{network_.solve(steps) - (byte_price * capacity), -capacity};
  for (const NodeId node : members_) {
    cut.over += network_.is_with_source(vertex(node)) ? static_cast<double>(problem_.nodes[node].least.size) : 0;
  }
  return cut;
}

Seconds StageCost::least(int first, int last, DeviceId device, std::size_t& steps) {
  first_ = first;
  last_ = last;
  device_ = device;
  link_cost_ = problem_.cheapest_link(device);
  // The bound is concave in the price, and each cut is a tangent to it. Try next where the two latest tangents meet.
  Cut large = cut_at(0, steps);
  Seconds best = large.cost;
  if (large.over <= 0 || best == kForever) {
    return best;
  }
  double price = (best + 1e-9) / large.over;
  std::optional<Cut> small;
  for (int i = 0; i < kMostPrices; ++i) {
    const Cut cut = cut_at(price, steps);
    best = std::max(best, cut.cost);
    const Cut line{cut.cost - (price * cut.over), cut.over};
    if (cut.over > 0) {
      large = line;
    } else {
      small.emplace(line);
    }
    const double next = small ? (small->cost - large.cost) / (large.over - small->over) : 8 * price;
    if (next <= 0 || (small && !is_better(best, large.cost + (next * large.over)))) {
      break;
    }
    price = next;
  }
  return best;
}

}  // namespace cleave
