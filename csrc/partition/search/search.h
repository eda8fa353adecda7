#pragma once

#include <functional>

#include "cost/problem.h"

/// The methods that `solve` combines, each in a file of its own.
namespace cleave {

/// The `number`th of an endless series of topological orders. Number 0 is the order of the ids. The others go depth
/// first, breadth first or a mix, from the inputs or from the outputs, with ties broken at random.
std::vector<NodeId> topological_order(const Problem& problem, std::size_t number);

/// For each position in the order, and for its end, the bytes that would cross a cut just before it.
std::vector<double> bytes_across(const Problem& problem, const std::vector<NodeId>& order);

/// Cuts each of several topological orders into its best consecutive slices, one for each device, by dynamic
/// programming. For latency, slices are assumed not to overlap in time. A result may exceed `room`: a group follows its
/// first node, and where devices may run several stages, a node that its slice's device cannot run goes to another.
/// Stops after about `steps` steps, but always finishes one order.
std::vector<Solution> slice_orders(const Problem& problem, const DeviceBytes& room, std::size_t steps);

/// Where annealing picks the nodes that it tries to move.
enum class Scope : std::uint8_t {
  kBorders,   ///< Mostly where stages meet.
  kOneStage,  ///< In one stage and its surroundings, chosen by the seed.
  kEachNode,  ///< At each node in turn, and only downhill. It ignores `heat`.
};

struct AnnealOptions {
  std::size_t steps = 0;
  double heat = 0;  ///< The first temperature, as a share of what one stage of the start takes.
  unsigned seed = 0;
  Scope scope = Scope::kBorders;
};

/// The least gain that justifies one more stage in a solution of this value. It keeps out nearly useless stages.
Seconds stage_price(const Problem& problem, const Solution& solution, Seconds value);

/// Simulated annealing from a solution that obeys the rules, and need not fit. It shifts the borders between stages,
/// opens stages, reorders them and changes their devices. Returns the best solution within `room` that it met.
std::optional<Solution> anneal(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               const AnnealOptions& options);

/// Multilevel refinement. It anneals a problem whose nodes are long runs of the start's nodes, then one with shorter
/// runs of the result's, and so on down to single nodes. Nothing, if it met no solution within `room`.
std::optional<Solution> refine(const Problem& problem, const DeviceBytes& room, const Solution& start,
                               AnnealOptions options);

/// The outcome of an exact search.
struct ExactResult {
  std::optional<Solution> better{};  ///< The best solution found that beats the known value.
  Seconds bound = 0;                 ///< A lower bound on the objective, or 0 if the steps ran out.
};

/// Branch and bound over all solutions that fit by `least`. Only those that `accepts` takes count as found, but the
/// bound covers the others too. `known` is the value of some solution, or kForever.
ExactResult branch_and_bound(const Problem& problem, Seconds known, const std::function<bool(const Solution&)>& accepts,
                             std::size_t steps);

/// The best throughput with one stage on each device. The first stages of a pipeline always form an ideal, a set that
/// holds all that comes before its nodes, so a dynamic program over the ideals meets every pipeline. It ignores groups,
/// and its solution fits only by `least`. `known` is the value of some solution, or kForever.
ExactResult search_ideals(const Problem& problem, Seconds known, std::size_t steps);

}  // namespace cleave
