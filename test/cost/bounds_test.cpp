#include "cost/bounds/bounds.h"

#include <gtest/gtest.h>

#include "cost/bounds/min_cut.h"
#include "cost/bounds/obstacle.h"
#include "helpers/problems.h"

namespace cleave::test {
namespace {

TEST(Bounds, AreNeverAboveTheOptimumAndOftenReachIt) {
  for (const Rules rules : kAllRules) {
    int reached = 0;
    for (unsigned seed = 0; seed < 700; ++seed) {
      SCOPED_TRACE(testing::Message() << "rules " << static_cast<int>(rules) << ", seed " << seed);
      const Problem problem = random_problem(rules, small_size(rules, seed), seed);
      const Seconds optimum = brute_force(problem);
      const Seconds quick = quick_bound(problem);
      const Seconds bound = quick == kForever ? quick : std::max(quick, thorough_bound(problem, kForever));
      ASSERT_LE(bound, optimum + 1e-7);
      reached += bound >= optimum - 1e-7 ? 1 : 0;
    }
    EXPECT_GT(reached, 100) << static_cast<int>(rules);
  }
}

TEST(Bounds, ChargeTheCutsThatMemoryForcesOnAChain) {
  // Four nodes of size 1 and time 1, on two devices of size 3. The cheapest cut sends 2, which both sides pay.
  Problem problem;
  problem.devices = IdVector<DeviceId, Problem::Processor>(2, {.capacity = 3, .one_stage = true, .send_per_byte = 1});
  problem.link_costs.assign(4, {.per_byte = 1});
  problem.nodes = IdVector<NodeId, Problem::Node>(4, {{1}, {1}, DeviceSet(3)});
  problem.times.emplace_back(4, 1.0);
  for (const double bytes : {5, 2, 7}) {
    const auto maker = static_cast<NodeId>(problem.tensors.size());
    problem.tensors.add({maker, bytes});
    problem.readers.add_row(std::array{static_cast<NodeId>(index(maker) + 1)});
  }
  problem.connect();
  EXPECT_DOUBLE_EQ(quick_bound(problem), 4 + 2 + 2);
  EXPECT_DOUBLE_EQ(thorough_bound(problem, kForever), 4 + 2 + 2);
}

/// A chain of nodes that take 1 each, with tensors that take `transfer` to send, on devices that overlap.
Problem uniform_chain(std::size_t nodes, std::size_t devices, double transfer) {
  Problem problem;
  problem.objective = Objective::kThroughput;
  problem.devices = IdVector<DeviceId, Problem::Processor>(devices);
  problem.link_costs.assign(devices * devices, {.per_byte = 1});
  problem.nodes = IdVector<NodeId, Problem::Node>(nodes, {.allowed = DeviceSet((1U << devices) - 1)});
  problem.times.emplace_back(nodes, 1.0);
  for (std::size_t at = 1; at < nodes; ++at) {
    problem.tensors.add({static_cast<NodeId>(at - 1), transfer});
    problem.readers.add_row(std::array{static_cast<NodeId>(at)});
  }
  problem.connect();
  return problem;
}

TEST(Bounds, ChargeTheTransfersOfAPipelineWhoseDevicesMayRunSeveralStages) {
  // The first device takes 13 of the 40 nodes, and each other 9 and a transfer of 4. The work alone gives 10.
  const Problem problem = uniform_chain(40, 4, 4);
  EXPECT_DOUBLE_EQ(quick_bound(problem), 10);
  EXPECT_GT(thorough_bound(problem, 13), 12.5);
  EXPECT_LE(thorough_bound(problem, 13), 13);
}

TEST(Bounds, ChargeTheTransferToTheOverflow) {
  // The device holds 6 of the 10 nodes. The others take 3 each on the host, after one transfer of 5.
  Problem problem = uniform_chain(10, 2, 5);
  problem.objective = Objective::kLatency;
  problem.devices[DeviceId{0}] = {.capacity = 6, .blocking = true};
  problem.devices[DeviceId{1}] = {.column = 1, .blocking = true};
  problem.times.emplace_back(10, 3.0);
  for (Problem::Node& node : problem.nodes) {
    node.load = node.least = {1};
  }
  EXPECT_NEAR(thorough_bound(problem, 23), 6 + (4 * 3) + 5, 0.05);
}

TEST(Obstacle, IsFoundOnlyWhereNothingFits) {
  int found = 0;
  int hopeless = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(Rules::kSerial, 2 + (seed % 6), seed);
    const bool is_hopeless = brute_force(problem) == kForever;
    const bool is_found = find_obstacle(problem).has_value();
    ASSERT_TRUE(is_hopeless || !is_found);
    found += is_found ? 1 : 0;
    hopeless += is_hopeless ? 1 : 0;
  }
  EXPECT_GT(2 * found, hopeless);
}

TEST(MinCut, EqualsTheCheapestOfAllCuts) {
  constexpr unsigned kVertices = 8;
  MinCut network;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    network.clear();
    for (unsigned i = 2; i < kVertices; ++i) {
      network.add_vertex();
    }
    std::vector<double> cuts(1U << kVertices);
    for (int edge = 0; edge < 24; ++edge) {
      const auto from = static_cast<unsigned>(random() % kVertices);
      const auto to = static_cast<unsigned>(random() % kVertices);
      const double cost = random() % 12 == 0 ? kForever : static_cast<double>(random() % 9);
      network.add_edge(from, to, cost);
      for (unsigned side = 0; side < cuts.size(); ++side) {
        cuts[side] += ((side >> from) & ~(side >> to) & 1U) != 0 ? cost : 0;
      }
    }
    double least = kForever;
    for (unsigned side = 1; side < cuts.size(); side += 4) {  // With the source, and without the sink.
      least = std::min(least, cuts[side]);
    }
    std::size_t steps = 0;
    EXPECT_EQ(network.solve(steps), least);
  }
}

}  // namespace
}  // namespace cleave::test
