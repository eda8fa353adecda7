#include "cost/bounds/obstacle.h"

#include <algorithm>

namespace cleave {
namespace {

constexpr std::ptrdiff_t kPackingSteps = 2'000'000;
constexpr std::size_t kMostItemsPacked = 32;

/// The items that may use no device without a limit, largest first.
std::vector<Obstacle::Item> confined_items(const Problem& problem) {
  std::vector<Obstacle::Item> items;
  for (const NodeId node : problem.nodes.ids()) {
    const GroupId group = problem.nodes[node].group;
    if (group != kNone<GroupId> && problem.groups[group].front() != node) {
      continue;
    }
    Obstacle::Item item{node};
    for (const NodeId each : group == kNone<GroupId> ? std::span(&node, 1) : problem.groups[group]) {
      item.node = problem.nodes[each].least.size > problem.nodes[item.node].least.size ? each : item.node;
      ++item.nodes;
      item.load.add(problem.nodes[each].least);
      item.allowed &= problem.nodes[each].allowed;
    }
    if (std::ranges::none_of(problem.devices.ids(), [&](DeviceId id) {
          return item.allowed[index(id)] && problem.devices[id].capacity == kUnlimited;
        })) {
      items.push_back(item);
    }
  }
  std::ranges::stable_sort(items, std::greater{}, [](const Obstacle::Item& item) { return item.load.total(); });
  return items;
}

/// Bin packing by depth-first search.
class Packing {
 public:
  explicit Packing(const Problem& problem)
      : problem_(problem), kinds_(device_kinds(problem, problem.capacities())), loads_(problem.devices.size()) {}

  /// False only if the items are proved not to fit.
  bool may_fit(std::span<const Obstacle::Item> items) {
    if (items.empty() || --steps_ < 0) {
      return true;
    }
    for (const std::vector<DeviceId>& kind : kinds_) {
      // Of the empty devices of one kind, the first stands for all.
      for (std::size_t at = 0; at < kind.size() && (at == 0 || loads_[kind[at - 1]].total() > 0); ++at, --steps_) {
        const DeviceId id = kind[at];
        const Load before = loads_[id];
        loads_[id].add(items.front().load);
        const bool fits = items.front().allowed[index(id)] && loads_[id].total() <= problem_.devices[id].capacity &&
                          may_fit(items.subspan(1));
        loads_[id] = before;
        if (fits) {
          return true;
        }
      }
    }
    return false;
  }

 private:
  const Problem& problem_;
  DeviceKinds kinds_;
  IdVector<DeviceId, Load> loads_;
  std::ptrdiff_t steps_ = kPackingSteps;
};

}  // namespace

std::optional<Obstacle> find_obstacle(const Problem& problem) {
  const std::vector<Obstacle::Item> items = confined_items(problem);
  if (items.empty()) {
    return std::nullopt;
  }
  DeviceSet usable;
  Load all;
  for (const Obstacle::Item& item : items) {
    if (std::ranges::none_of(problem.devices.ids(), [&](DeviceId id) {
          return item.allowed[index(id)] && item.load.total() <= problem.devices[id].capacity;
        })) {
      return Obstacle{Obstacle::Kind::kItem, {item}};
    }
    usable |= item.allowed;
    all.add(item.load);
  }
  double room = 0;
  for (const DeviceId id : problem.devices.ids()) {
    room += usable[index(id)] ? static_cast<double>(problem.devices[id].capacity) : 0;
  }
  if (static_cast<double>(all.total()) > room) {
    const auto working = [](const Obstacle::Item& item) { return item.load.working; };
    return Obstacle{Obstacle::Kind::kTotal, {std::ranges::max(items, {}, working)}, all.size};
  }
  Packing packing(problem);
  for (std::size_t count = 2; count <= std::min(items.size(), kMostItemsPacked); ++count) {
    if (const auto largest = std::span(items).first(count); !packing.may_fit(largest)) {
      return Obstacle{Obstacle::Kind::kPacking, {largest.begin(), largest.end()}};
    }
  }
  return std::nullopt;
}

}  // namespace cleave
