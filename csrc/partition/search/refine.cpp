#include "cost/coarsen.h"
#include "cost/staging.h"
#include "partition/search/search.h"

namespace cleave {
namespace {

constexpr std::size_t kFewestClusters = 500;
constexpr std::size_t kCoarseningFactor = 12;

/// Runs of up to `length` nodes that follow one another in a stage, and may go on the same devices.
Clusters runs_of(const Problem& problem, const Solution& solution, std::size_t length) {
  Clusters cluster(problem.nodes.size());
  NodeId previous = kNone<NodeId>;
  std::size_t taken = 0;
  for (const NodeId node : run_order(solution)) {
    const bool is_first = previous == kNone<NodeId>;
    const bool joins = !is_first && taken < length && solution.stage[node] == solution.stage[previous] &&
                       problem.nodes[node].allowed == problem.nodes[previous].allowed;
    cluster[node] = is_first ? NodeId{} : static_cast<NodeId>(index(cluster[previous]) + (joins ? 0 : 1));
    taken = joins ? taken + 1 : 1;
    previous = node;
  }
  return cluster;
}

}  // namespace

std::optional<Solution> refine(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               AnnealOptions options) {
  std::vector<std::size_t> lengths{1};
  while (problem.nodes.size() / (lengths.back() * kCoarseningFactor) >= kFewestClusters) {
    lengths.push_back(lengths.back() * kCoarseningFactor);
  }
  options.steps /= lengths.size();
  std::optional<Solution> best;
  for (; lengths.back() > 1; lengths.pop_back(), options.heat /= kCoarseningFactor) {
    const Coarsening coarse = coarsen(problem, runs_of(problem, best ? *best : start, lengths.back()));
    const std::optional<Solution> shrunk = coarse.shrink(best ? *best : start);
    if (const auto found = shrunk ? anneal(coarse.problem, room, *shrunk, options) : std::nullopt) {
      best = coarse.expand(*found);
    }
  }
  std::optional<Solution> found = anneal(problem, room, best ? *best : start, options);
  return found ? found : best;
}

}  // namespace cleave
