#include "cost/bounds/bounds.h"

#include <gtest/gtest.h>

#include "cost/bounds/min_cut.h"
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
  problem.one_stage_each = true;
  problem.devices = IdVector<DeviceId, Problem::Processor>(2, {.capacity = 3, .send_per_byte = 1});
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
