#include "alias/locations.h"

#include <bit>

#include "ir/values.h"
#include "support/disjoint_sets.h"
#include "support/rows.h"

namespace cleave {
namespace {

using Root = PointsToGraph::Root;

constexpr std::size_t kBits = 64;

bool is_outside(const PointsToGraph::Point& point) {
  return point.root == Root::kArgument || point.root == Root::kState;
}

}  // namespace

Locations::Locations(const Program& program, Effects& effects) {
  PointsToGraph flow = trace_flow(program, effects);
  points_.resize(flow.points.size());
  find_families(flow);
  find_roots(flow);
  for (const Root root : {Root::kArgument, Root::kState}) {
    for (std::size_t point = 0; point < points_.size(); ++point) {
      for (const LocationId location :
           flow.points[point].root == root ? of(points_[point]) : std::vector<LocationId>()) {
        outlives_[location] = root;
      }
    }
  }
  point_of_ = std::move(flow.point_of);
}

void Locations::find_families(const PointsToGraph& flow) {
  DisjointSets families(points_.size());
  DisjointSets containers(points_.size());
  std::optional<std::size_t> argument;  // The caller may pass one container twice.
  for (std::size_t to = 0; to < points_.size(); ++to) {
    const PointsToGraph::Point& point = flow.points[to];
    for (const PointsToGraph::Edge& edge : point.from) {
      families.join(edge.point, to);
      if (!point.is_tensor && !flow.points[edge.point].is_tensor) {
        containers.join(edge.point, to);
      }
    }
    if (!point.is_tensor && point.root == Root::kArgument) {
      containers.join(argument.value_or(to), to);
      argument = to;
    }
  }
  for (std::size_t point = 0; point < points_.size(); ++point) {
    points_[point].family = families.find(point);
    if (!flow.points[point].is_tensor) {
      const std::size_t first = containers.find(point);
      points_[point].container = first == point ? outlives_.add(Root::kLocal) : points_[first].container;
    }
  }
}

/// A point that nothing earlier flows into makes memory of its own. Two aliases then share that of a common source.
void Locations::find_roots(const PointsToGraph& flow) {
  const Rows<std::size_t, std::size_t> into(points_.size(), [&](const auto& add) {
    for (std::size_t to = 0; to < points_.size(); ++to) {
      for (const PointsToGraph::Edge& edge : flow.points[to].from) {
        add(edge.point, to);
      }
    }
  });
  tensors_.resize(points_.size());
  std::vector<std::size_t> counts(points_.size(), 0);
  std::vector<std::size_t> pending;
  for (std::size_t start = 0; start < points_.size(); ++start) {
    Point& root = points_[start];
    if (root.roots != 0 && !is_outside(flow.points[start])) {
      continue;
    }
    if (counts[root.family] < kBits) {
      tensors_[root.family].push_back(outlives_.add(Root::kLocal));
    }
    root.roots |= std::uint64_t{1} << (counts[root.family]++ % kBits);
    root.may_be_state |= flow.points[start].root == Root::kState;
    for (pending.push_back(start); !pending.empty();) {
      const Point from = points_[pending.back()];
      const std::span<const std::size_t> targets = into[pending.back()];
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
    locations.push_back(tensors_[point.family][std::countr_zero(roots)]);
  }
  if (point.container != kNone<LocationId>) {
    locations.push_back(point.container);
  }
  return locations;
}

std::vector<LocationId> Locations::of(const jit::Value* value) const {
  const auto found = point_of_.find(value);
  if (found == point_of_.end() || value->mustBeNone()) {
    return {};
  }
  const Point& point = points_[found->second];
  return holds_tensors(value->type()) ? of(point) : std::vector{point.container};
}

std::vector<LocationId> Locations::written(const Effect& effect, const Operand& operand) const {
  const jit::Value* value = operand.value();
  const bool only_rearranges = !is_one_tensor(value->type()) && !value->mustBeNone() &&
                               (effect.kind != TaskKind::kCompute && !effect.side_effects);
  return only_rearranges ? std::vector{points_[point_of_.at(value)].container} : of(value);
}

bool Locations::may_be_state(const jit::Value* value) const {
  const auto found = point_of_.find(value);
  return found != point_of_.end() && points_[found->second].may_be_state;
}

}  // namespace cleave
