#include "alias/locations.h"

#include <bit>

#include "ir/values.h"
#include "support/disjoint_sets.h"

namespace cleave {
namespace {

using Root = PointsToGraph::Root;

constexpr std::size_t kBits = 64;

}  // namespace

Locations::Locations(const PointsToGraph& graph, const std::vector<AliasSetId>& set_of)
    : graph_(graph), points_(graph.points.size()) {
  for (std::size_t point = 0; point < points_.size(); ++point) {
    points_[point].alias_set = index(set_of[point]);
  }
  find_containers();
  find_roots();
  for (const Root root : {Root::kArgument, Root::kState}) {
    for (std::size_t point = 0; point < points_.size(); ++point) {
      if (graph.points[point].root != root) {
        continue;
      }
      for (const LocationId location : of(points_[point])) {
        owners_[location] = root;
      }
    }
  }
}

/// Containers that may be, hold or be held by one another are one location.
void Locations::find_containers() {
  DisjointSets containers(points_.size());
  for (std::size_t to = 0; to < points_.size(); ++to) {
    for (const PointsToGraph::Edge& edge : graph_.points[to].from) {
      if (!graph_.points[to].is_tensor && !graph_.points[edge.point].is_tensor) {
        containers.join(edge.point, to);
      }
    }
  }
  for (std::size_t point = 0; point < points_.size(); ++point) {
    if (!graph_.points[point].is_tensor) {
      const std::size_t first = containers.find(point);
      points_[point].container = first == point ? owners_.add(Root::kLocal) : points_[first].container;
    }
  }
}

/// An external point, or one that no earlier point reaches, gets a new location, which spreads along its alias edges.
void Locations::find_roots() {
  tensors_.resize(points_.size());
  std::vector<std::size_t> counts(points_.size(), 0);
  std::vector<std::size_t> pending;
  for (std::size_t start = 0; start < points_.size(); ++start) {
    Point& root = points_[start];
    if (root.roots != 0 && !graph_.points[start].is_external()) {
      continue;
    }
    if (counts[root.alias_set] < kBits) {
      tensors_[root.alias_set].push_back(owners_.add(Root::kLocal));
    }
    root.roots |= std::uint64_t{1} << (counts[root.alias_set]++ % kBits);
    root.may_be_state |= graph_.points[start].root == Root::kState;
    for (pending.push_back(start); !pending.empty();) {
      const Point from = points_[pending.back()];
      const std::vector<std::size_t>& targets = graph_.points[pending.back()].into;
      pending.pop_back();
      for (const std::size_t target : targets) {
        Point& to = points_[target];
        if ((from.roots & ~to.roots) != 0 || (from.may_be_state && !to.may_be_state)) {
          to.roots |= from.roots;
          to.may_be_state |= from.may_be_state;
          pending.push_back(target);
        }
      }
    }
  }
}

std::vector<LocationId> Locations::of(const Point& point) const {
  std::vector<LocationId> locations;
  for (std::uint64_t roots = point.roots; roots != 0; roots &= roots - 1) {
    locations.push_back(tensors_[point.alias_set][std::countr_zero(roots)]);
  }
  if (point.container != kNone<LocationId>) {
    locations.push_back(point.container);
  }
  return locations;
}

std::vector<LocationId> Locations::of(const jit::Value* value) const {
  const auto found = graph_.point_of.find(value);
  if (found == graph_.point_of.end() || value->mustBeNone()) {
    return {};
  }
  const Point& point = points_[found->second];
  return holds_tensors(value->type()) ? of(point) : std::vector{point.container};
}

std::vector<LocationId> Locations::written(const Operand& operand) const {
  if (operand.write == Write::kContainer) {
    return {points_[graph_.point_of.at(operand.value())].container};
  }
  return of(operand.value());
}

bool Locations::may_be_state(const jit::Value* value) const {
  const auto found = graph_.point_of.find(value);
  return found != graph_.point_of.end() && points_[found->second].may_be_state;
}

}  // namespace cleave
