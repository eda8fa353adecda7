#include <gtest/gtest.h>

#include "cost/coarsen.h"
#include "helpers/problems.h"
#include "partition/search/incremental_evaluator.h"
#include "partition/search/search.h"
#include "partition/search/solve.h"

namespace cleave::test {
namespace {

class Search : public testing::TestWithParam<Rules> {};
INSTANTIATE_TEST_SUITE_P(AllRules, Search, testing::ValuesIn(kAllRules));

/// With room for about a third of the nodes on each limited device.
Problem larger_problem(Rules rules, std::size_t nodes, unsigned seed) {
  Problem problem = random_problem(rules, nodes, seed);
  for (Problem::Processor& device : problem.devices) {
    device.capacity = device.capacity == kUnlimited ? kUnlimited : static_cast<Bytes>(3 * nodes);
  }
  return problem;
}

TEST_P(Search, EqualsBruteForceAndProvesIt) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(GetParam(), small_size(GetParam(), seed), seed);
    const Seconds optimum = brute_force(problem);
    const Solved solved = solve(problem);
    ASSERT_EQ(solved.solution.has_value(), optimum < kForever);
    if (solved.solution) {
      ASSERT_TRUE(is_valid(problem, *solved.solution));
      ASSERT_NEAR(value_of(problem, *solved.solution), optimum, 1e-7);
      ASSERT_NEAR(solved.lower_bound, optimum, 1e-7);
    }
  }
}

TEST_P(Search, RefinesSlicesIntoValidSolutionsThatAreNoWorse) {
  int refined = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    const Problem whole = larger_problem(GetParam(), seed == 0 ? 7000 : 40, seed);
    const Coarsening grouped = coarsen_groups(whole, whole.limits_stages() ? SIZE_MAX : 4);
    const Problem& problem = grouped.problem;
    for (const Solution& start : slice_orders(problem, problem.capacities(), 0)) {
      const auto found = obeys_rules(problem, start) ? refine(problem, problem.capacities(), start,
                                                              {200'000, 0.05, seed, static_cast<Scope>(seed % 3)})
                                                     : std::nullopt;
      if (found) {
        ++refined;
        EXPECT_TRUE(is_valid(whole, grouped.expand(*found)));
        EXPECT_TRUE(!is_valid(problem, start) || problem.time_model == TimeModel::kDataflow ||
                    value_of(problem, *found) <= 1.001 * value_of(problem, start));
      }
    }
  }
  EXPECT_GT(refined, 5);
}

TEST_P(Search, GivesTheSameResultEachTime) {
  const Problem problem = larger_problem(GetParam(), 26, 1);
  EXPECT_EQ(solve(problem).solution, solve(problem).solution);
}

/// The board's solution, with its stages numbered as they run.
Solution solution_of(const IncrementalEvaluator& evaluator) {
  Solution solution = evaluator.solution();
  solution.device = {};
  for (const StageId stage : evaluator.order()) {
    solution.device.add(evaluator.solution().device[stage]);
  }
  for (StageId& stage : solution.stage) {
    stage = static_cast<StageId>(evaluator.rank(stage));
  }
  return solution;
}

TEST_P(Search, TheIncrementalEvaluatorAgreesWithAFreshEvaluation) {
  for (unsigned seed = 0; seed < 40 && GetParam() != Rules::kDataflow; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Problem problem = random_problem(GetParam(), 20, seed);
    const DeviceBytes room = problem.capacities();
    IncrementalEvaluator evaluator(problem, room, stages_along(topological_order(problem, seed), NodeLabels(20)));
    for (int trial = 0; trial < 300; ++trial) {
      const auto node = static_cast<NodeId>(random() % 20);
      const StageId to = random() % 2 == 0 ? evaluator.order()[random() % evaluator.order().size()]
                                           : evaluator.open(random() % (evaluator.order().size() + 1),
                                                            static_cast<DeviceId>(random() % problem.devices.size()));
      const auto rank = [&](NodeId each) { return evaluator.rank(evaluator.solution().stage[each]); };
      if (rank(node) != evaluator.rank(to) &&
          std::ranges::all_of(problem.before[node], [&](NodeId n) { return rank(n) <= evaluator.rank(to); }) &&
          std::ranges::all_of(problem.after[node], [&](NodeId n) { return rank(n) >= evaluator.rank(to); })) {
        evaluator.move({&node, 1}, to);
      }
      if (random() % 3 == 0) {
        evaluator.undo();
      } else {
        evaluator.keep();
      }
      if (const std::size_t first = random() % evaluator.order().size(); first + 1 < evaluator.order().size()) {
        evaluator.swap_stages(first);
      }
      const Solution solution = solution_of(evaluator);
      const DeviceBytes memory = memory_of(problem, solution, &Problem::Node::load);
      Bytes excess = 0;
      for (const DeviceId id : room.ids()) {
        excess += std::max<Bytes>(0, memory[id] - room[id]);
      }
      ASSERT_NEAR(evaluator.score().value, value_of(problem, solution), 1e-7);
      ASSERT_EQ(evaluator.score().excess, excess);
    }
  }
}

TEST(Ideals, GiveTheBestPipeline) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(Rules::kPipeline, 2 + (seed % 7), seed);
    const Seconds optimum = brute_force(problem);
    const Coarsening grouped = coarsen_groups(problem, SIZE_MAX);
    const Seconds known = seed % 2 == 0 ? kForever : optimum + 1;
    EXPECT_LE(search_ideals(coarsen_leaves(grouped, kUnlimited).problem, known, SIZE_MAX).bound, optimum + 1e-7);
    if (grouped.problem.groups.size() == 0 && problem.link_cost(DeviceId{1}, DeviceId{0}) == LinkCost{0, 1} &&
        device_kinds(problem, problem.capacities()).front().size() == 2) {
      EXPECT_DOUBLE_EQ(search_ideals(grouped.problem, known, SIZE_MAX).bound, optimum);
    }
  }
}

}  // namespace
}  // namespace cleave::test
