#include <algorithm>

#include "cost/evaluate.h"
#include "partition/search/search.h"
#include "partition/search/solve.h"

namespace cleave {
namespace {

constexpr std::size_t kMostNodesToEvenOut = 50'000;
constexpr int kMostBisections = 7;
constexpr double kEvenEnough = 0.005;

/// How full a solution leaves its devices with a limit, as shares of their capacities.
struct Fill {
  double most = 0;
  double mean = 0;
};

Fill fill_of(const DeviceBytes& memory, const DeviceBytes& capacities, const DeviceSet& used) {
  Fill fill;
  double held = 0;
  double room = 1;
  for (const DeviceId id : capacities.ids()) {
    if (used[index(id)] && capacities[id] != kUnlimited) {
      fill.most = std::max(fill.most, static_cast<double>(memory[id]) / static_cast<double>(capacities[id]));
      held += static_cast<double>(memory[id]);
      room += static_cast<double>(capacities[id]);
    }
  }
  fill.mean = held / room;
  return fill;
}

}  // namespace

// Bisects for the smallest share of each device's memory within which slicing still finds so quick a solution.
Solution even_out(const Problem& problem, Solution solution,
                  const std::function<DeviceBytes(const Solution&)>& true_memory) {
  const DeviceBytes capacities = problem.capacities();
  DeviceSet used;
  for (const DeviceId id : solution.device) {
    used.set(index(id));
  }
  const auto is_limited = [&](DeviceId id) { return used[index(id)] && capacities[id] != kUnlimited; };
  if (std::ranges::count_if(capacities.ids(), is_limited) < 2 || problem.nodes.size() > kMostNodesToEvenOut) {
    return solution;
  }
  const Seconds value = value_of(problem, solution);
  const DeviceBytes first = true_memory(solution);
  Fill best = fill_of(first, capacities, used);
  const auto is_as_good = [&](const Solution& other, const DeviceBytes& memory) {
    return other.device.size() <= solution.device.size() &&
           std::ranges::all_of(other.device, [&](DeviceId id) { return used[index(id)]; }) &&
           std::ranges::all_of(capacities.ids(),
                               [&](DeviceId id) { return is_limited(id) || memory[id] <= first[id]; });
  };
  double too_small = best.mean;
  double enough = best.most;
  for (int round = 0; round < kMostBisections && enough - too_small > kEvenEnough; ++round) {
    const double share = (too_small + enough) / 2;
    DeviceBytes room;
    for (const DeviceId id : capacities.ids()) {
      room.add(is_limited(id)    ? static_cast<Bytes>(share * static_cast<double>(capacities[id]))
               : used[index(id)] ? kUnlimited
                                 : 0);
    }
    const std::vector<Solution> found = slice_orders(problem, room, 0);
    if (found.empty() || is_better(value, value_of(problem, found.front())) || !obeys_rules(problem, found.front())) {
      too_small = share;
      continue;
    }
    enough = share;
    const DeviceBytes memory = true_memory(found.front());
    if (const Fill fill = fill_of(memory, capacities, used);
        fill.most < best.most && is_as_good(found.front(), memory)) {
      best = fill;
      solution = found.front();
    }
  }
  return solution;
}

}  // namespace cleave
