#include <algorithm>
#include <random>

#include "helpers/errors.h"
#include "helpers/placing.h"
#include "helpers/problems.h"
#include "helpers/tight_models.h"
#include "support/fail.h"

namespace cleave::test {
namespace {

constexpr Bytes kMiB = 1 << 20;

/// The verified device of each operator.
std::vector<int> fill(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options = {}) {
  return operator_labels(graph, checked(graph, devices, "auto", options).placement);
}

TEST(Auto, UsesOneDeviceWhenOneIsEnough) {
  EXPECT_EQ(fill(chain({{10, 1}, {10, 1}}), devices_with({15 * kMiB, 30 * kMiB})), (std::vector{1, 1}));
}

TEST(Auto, CutsWhereLittleCrosses) {
  // The first device could take four layers, but only 1 MiB crosses after the third.
  const TaskGraph graph = chain({{20, 9}, {20, 9}, {20, 1}, {20, 9}, {20, 9}, {20, 1}});
  EXPECT_EQ(fill(graph, devices_with({100 * kMiB, 100 * kMiB})), (std::vector{0, 0, 0, 1, 1, 1}));
}

TEST(Auto, GivesTheHostOnlyTheOverflow) {
  const Devices devices = devices_with({35 * kMiB}, /*host=*/true);
  // The device holds three layers with weights. Among the last three lies one without, which is quicker there too.
  EXPECT_EQ(fill(chain({{10, 1}, {10, 1}, {10, 1}, {10, 1}, {0, 1}, {10, 1}}), devices),
            (std::vector{1, 1, 0, 0, 0, 0}));
  EXPECT_EQ(fill(chain({{99, 1}, {10, 1}, {10, 1}}), devices), (std::vector{1, 0, 0}));
  EXPECT_EQ(fill(chain({{10, 1}, {99, 1}, {10, 1}}), devices), (std::vector{0, 1, 0}));
}

TEST(Auto, ReturnsToATiedWeightRatherThanSendIt) {
  GraphBuilder builder(1);
  const ValueId embedded = builder.op({GraphBuilder::input()}, kMiB, 50 * kMiB);
  const ValueId table = builder.last_weight();
  const ValueId hidden = builder.op({embedded}, kMiB, 60 * kMiB);
  const TaskGraph graph = builder.finish({builder.op({hidden, table}, kMiB)});
  EXPECT_EQ(fill(graph, devices_with({70 * kMiB, 70 * kMiB, 70 * kMiB})), (std::vector{0, 1, 0}));
}

TEST(Auto, PacksTablesThatProgramOrderCannot) {
  // Only 30 + 70 and 40 + 60 fit.
  const std::vector<int> labels =
      fill(chain({{30, 1}, {40, 1}, {60, 1}, {70, 1}}), devices_with({103 * kMiB, 103 * kMiB}));
  EXPECT_EQ(labels[0], labels[3]);
  EXPECT_EQ(labels[1], labels[2]);
}

TEST(Auto, SaysWhatIsNeededAndOffered) {
  // The second layer needs 30 + 1 + 2 MiB, which is 13 MiB more than a device has.
  EXPECT_TRUE(
      fails_with([] { fill(chain({{5, 1}, {30, 2}}), devices_with({20 * kMiB, 20 * kMiB})); },
                 {"one node does not fit: op2 needs 33.0 MiB", "needs 38.0 MiB", "offer 40.0 MiB", "13.0 MiB more"}));
  EXPECT_TRUE(fails_with([] { fill(chain({{15, 1}, {16, 1}, {15, 1}}), devices_with({20 * kMiB, 20 * kMiB})); },
                         {"no placement fits", "needs 48.0 MiB", "offer 40.0 MiB", "op2 needs 18.0 MiB"}));
}

TEST(Auto, ARefusalSaysWhatProvesIt) {
  // No two of the layers fit one device.
  EXPECT_TRUE(fails_with([] { fill(chain({{11, 1}, {11, 1}, {11, 1}}), devices_with({20 * kMiB, 20 * kMiB})); },
                         {"this is proved: the 3 largest nodes cannot be shared out", "op1 (13.0 MiB)"}));
  EXPECT_TRUE(fails_with([] { fill(chain({{15, 1}, {16, 1}, {15, 1}}), devices_with({20 * kMiB, 20 * kMiB})); },
                         {"this is proved: the weights take 46.0 MiB", "needs 2.0 MiB more while it runs"}));
  // Each operator's own tensors fit, but thirty results wait for the end.
  GraphBuilder builder(kMiB);
  std::vector<ValueId> results{GraphBuilder::input()};
  for (int i = 0; i < 30; ++i) {
    results.push_back(builder.op({results.back()}, kMiB));
  }
  const TaskGraph graph = builder.finish(results);
  EXPECT_TRUE(fails_with([&] { fill(graph, devices_with({10 * kMiB, 10 * kMiB})); },
                         {"that the search could find", "it is not proved"}));
}

TEST(Auto, FitsModelsOnDevicesOnePercentLargerThanAKnownPlacement) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, devices] = tight_model(seed);
    EXPECT_NO_THROW(fill(graph, devices));
  }
}

TEST(Auto, WithOneStageEachItSendsATiedWeightRatherThanReturn) {
  GraphBuilder builder(1);
  const ValueId embedded = builder.op({GraphBuilder::input()}, kMiB, 50 * kMiB);
  const ValueId table = builder.last_weight();
  const TaskGraph graph = builder.finish({builder.op({builder.op({embedded}, kMiB, 60 * kMiB), table}, kMiB)});
  StrategyOptions options;
  options.model.one_stage_each = true;
  EXPECT_EQ(fill(graph, devices_with(std::vector(3, 70 * kMiB)), options), (std::vector{0, 1, 2}));
  EXPECT_THROW(fill(graph, devices_with(std::vector(2, 70 * kMiB)), options), NoPlacement);
}

TEST(Auto, SaysWhyALayerIsNotOnAnEarlierDevice) {
  // Both layers on sim:0 would take 20 MiB of weights and two tensors of 1 MiB.
  const Placed full = checked(chain({{10, 1}, {10, 1}}), devices_with({15 * kMiB, 15 * kMiB}), "auto", {});
  EXPECT_EQ(full.why_not_earlier.at(TaskId{2}),
            "has no room on sim:0: with its layer there, sim:0 would lack 7.0 MiB (7340032 bytes)");
  // The second layer would fit beside the first, but then its 9 MiB would cross, and not 1 MiB.
  const Placed cheap = checked(chain({{20, 1}, {1, 9}, {20, 1}}), devices_with({35 * kMiB, 35 * kMiB}), "auto", {});
  EXPECT_TRUE(cheap.why_not_earlier.at(TaskId{2}).starts_with(
      "would fit on sim:0, but at the price of a transfer: the result of op2, 9.0 MiB"))
      << cheap.why_not_earlier.at(TaskId{2});
}

TEST(Auto, FitsWheneverSomeTwoCutsOfTheProgramDo) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    constexpr int kOperators = 9;
    GraphBuilder builder(4);
    std::vector<ValueId> values{GraphBuilder::input()};
    for (int i = 0; i < kOperators; ++i) {
      values.push_back(
          builder.op({values.back(), values[random() % values.size()]}, 1 + (random() % 20), random() % 100));
    }
    const TaskGraph graph = builder.finish({values.back()});

    const Devices roomy = devices_with({kUnlimited, kUnlimited, kUnlimited});
    Bytes least = kUnlimited;
    for (int first = 0; first <= kOperators; ++first) {
      for (int second = first; second <= kOperators; ++second) {
        std::vector<int> labels(kOperators, 1);
        std::fill_n(labels.begin(), first, 0);
        std::fill(labels.begin() + second, labels.end(), 2);
        const MemoryUses memory = exact_memory(graph, roomy, placed(graph, roomy, labels)).memory;
        least =
            std::min(least, std::max({memory[DeviceId{0}].peak, memory[DeviceId{1}].peak, memory[DeviceId{2}].peak}));
      }
    }
    EXPECT_NO_THROW(fill(graph, devices_with({least, least, least})));
  }
}

/// The least value of any devices for the operators in program order, by the true memory.
Seconds brute_force_placement(const TaskGraph& graph, const Devices& devices, const CostModel& model) {
  const Lowering lowering(graph, devices, model);
  Seconds best = kForever;
  NodeLabels labels(lowering.problem.nodes.size());
  for_each_choice(labels, devices.offered_names().size(), [&] {
    std::vector<int> numbers;
    for (const DeviceId id : labels) {
      numbers.push_back(static_cast<int>(id));
    }
    const Placement placement = placed(graph, devices, numbers);
    const Solution solution = lowering.lower(placement);
    if (const Seconds value = value_of(lowering.problem, solution);
        value < best && obeys_rules(lowering.problem, solution) &&
        fits(peaks(graph, devices, placement), lowering.problem.capacities())) {
      best = value;
    }
  });
  return best;
}

TEST(Auto, IsNoWorseThanBruteForceUnderTrueMemory) {
  int solvable = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    TaskGraph graph = random_graph(3 + (seed % 5), seed);
    graph.tasks[TaskId{2}].allowed = DeviceSet(1 + (seed % 7));
    std::vector<Device> offered;
    for (std::size_t i = 0; i < 3; ++i) {
      offered.push_back(device(fmt::format("sim:{}", i), static_cast<Bytes>(120 + ((seed * (i + 7)) % 150))));
      offered.back().flops = 1e13 / static_cast<double>(1 + ((seed + i) % 3));
      offered.back().asynchronous = seed % 4 == 1;
    }
    const Devices devices(offered, "cpu", seed % 11 == 0 ? MemoryModel::kAdditive : MemoryModel::kPeak);
    StrategyOptions options;
    options.model.objective = seed % 4 == 0 ? Objective::kThroughput : Objective::kLatency;
    if (const Seconds optimum = brute_force_placement(graph, devices, options.model); optimum < kForever) {
      ++solvable;
      const Placed found = checked(graph, devices, "auto", options);
      EXPECT_LE(found.value, optimum * (1 + 1e-9));
      EXPECT_LE(found.lower_bound, found.value);
    }
  }
  EXPECT_GT(solvable, 800);
}

TEST(Auto, BalancesAPipelineForThroughput) {
  StrategyOptions options;
  options.model.objective = Objective::kThroughput;
  IdVector<TaskId, Seconds> times;
  for (const int time : std::array{0, 4, 1, 1, 2, 0}) {
    times.add(time);
  }
  options.model.costs.times = IdVector<DeviceId, IdVector<TaskId, Seconds>>(2, times);
  const TaskGraph graph = chain({{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  EXPECT_EQ(fill(graph, devices_with({99 * kMiB, 99 * kMiB}), options), (std::vector{0, 1, 1, 1}));
}

/// The stages of a chain with these times, on two devices between which a transfer is free.
std::size_t pipeline_stages(const std::vector<Seconds>& chain_times, Seconds expected_value,
                            bool are_profiled = false) {
  IdVector<TaskId, Seconds> times(1);
  for (const Seconds time : chain_times) {
    times.add(time);
  }
  times.add(0);
  StrategyOptions options;
  options.model = {.objective = Objective::kThroughput, .costs = {IdVector<DeviceId, decltype(times)>(2, times)}};
  options.model.costs.are_profiled = are_profiled;
  const TaskGraph graph = chain(std::vector<std::pair<Bytes, Bytes>>(chain_times.size(), {1, 1}), 1);
  const Placed placed = checked(
      graph, {{{.device = "cpu", .name = "a", .cores = {0}}, {.device = "cpu", .name = "b", .cores = {1}}}, "cpu"},
      "auto", options);
  EXPECT_NEAR(placed.value, expected_value, 1e-9 * expected_value);
  return cut_into_stages(graph, placed.placement).size();
}

TEST(Auto, APipelineReturnsToADeviceOnlyForARealGain) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<Seconds> times(100);
    std::ranges::generate(times, [&] { return 1 + (static_cast<double>(random() % 1000) / 1000); });
    const Seconds total = std::accumulate(times.begin(), times.end(), 0.0);
    Seconds best_cut = total;
    for (Seconds first = 0; const Seconds time : times) {
      first += time;
      best_cut = std::min(best_cut, std::max(first, total - first));
    }
    EXPECT_EQ(pipeline_stages(times, best_cut), 2);
  }
  // One cut leaves 45 on a device. The large node alone on the second leaves 30 on each.
  std::vector<Seconds> times(31, 1);
  times[15] = 30;
  EXPECT_EQ(pipeline_stages(times, 30), 3);
}

TEST(Auto, ASmallPipelineIsExactButDoesNotFollowTheNoiseOfAProfile) {
  // One cut gives 202 and 198, and the two inner layers on one device give 200 and 200.
  EXPECT_EQ(pipeline_stages({101, 101, 99, 99}, 202, /*are_profiled=*/true), 2);
  EXPECT_GT(pipeline_stages({101, 101, 99, 99}, 200), 2);
  EXPECT_EQ(pipeline_stages({1, 2, 1}, 2, /*are_profiled=*/true), 3);
}

TEST(Auto, UsesTheHostForSpeedOnlyWhenEveryCostIsGiven) {
  const TaskGraph graph = chain({{1, 1}, {1, 1}});
  std::vector<Device> offered{device("sim:0", 99 * kMiB), device("cpu")};
  offered[0].bandwidth = 1e6;
  EXPECT_EQ(fill(graph, {offered, "cpu"}), (std::vector{0, 0}));
  offered[1].bandwidth = 1e9;
  EXPECT_EQ(fill(graph, {offered, "cpu"}), (std::vector{1, 1}));
}

TEST(Auto, CutsAcrossTheQuickestLink) {
  StrategyOptions options;
  options.model.costs.links = {{.bandwidth = 1e9}, {"sim:3", "sim:1", 1e11}};
  const std::vector<int> labels = fill(chain({{10, 1}, {10, 1}}), devices_with(std::vector(4, 15 * kMiB)), options);
  EXPECT_EQ(labels[0] * labels[1], 3);
  options.model.costs.links = {{"gpu", "", 1e9}};
  EXPECT_TRUE(fails_with([&] { fill(chain({{1, 1}}), devices_with({9 * kMiB}), options); }, {"'gpu'", "sim:0"}));
}

TEST(Auto, CountsEveryOperatorAndTransferOfASerialPlan) {
  // Each layer is a call of 5 us, and moves 12 MiB at 5e11 bytes a second. The input, the cut and the result each send
  // 1 MiB.
  const Placed found = checked(chain({{10, 1}, {10, 1}}), devices_with({15 * kMiB, 15 * kMiB}), "auto", {});
  EXPECT_NEAR(found.value, (2 * (5e-6 + (12 * kMiB / 5e11))) + (3 * (1e-5 + (kMiB / 1.2e10))), 1e-12);
  EXPECT_EQ(found.lower_bound, found.value);
}

TEST(Single, TakesTheFirstDeviceThatHoldsEverything) {
  const TaskGraph graph = chain({{10, 1}, {10, 1}});
  EXPECT_EQ(place_on_single(graph, devices_with({21 * kMiB, 22 * kMiB})).device[TaskId{1}], DeviceId{1});
  EXPECT_TRUE(fails_with([&] { place_on_single(graph, devices_with({21 * kMiB})); }, {"22.0 MiB", "21.0 MiB"}));
}

}  // namespace
}  // namespace cleave::test
