#include <random>

#include "cost/additive.h"
#include "cost/memory_estimate.h"
#include "helpers/errors.h"
#include "helpers/placing.h"

namespace cleave::test {
namespace {

constexpr std::array kPartitioners{"size_based", "cost_aware", "kl_based"};

Devices additive(const std::vector<Bytes>& limits, bool host = false) {
  return devices_with(limits, host, MemoryModel::kAdditive);
}

/// The verified device of each operator.
std::vector<int> labels(const TaskGraph& graph, const Devices& devices, std::string_view strategy,
                        const StrategyOptions& options = {}) {
  return operator_labels(graph, checked(graph, devices, strategy, options).placement);
}

/// (a + b) + rand(4) + rand(4), on float[4].
TaskGraph three_adds() {
  GraphBuilder builder(16);
  const ValueId sum = builder.op({GraphBuilder::input(), builder.another_input(16)}, 16);
  return builder.finish({builder.op({builder.op({sum}, 16, 16)}, 16, 16)});
}

TEST(Additive, IsKeptUpAsNodesAreAddedAndRemoved) {
  const TaskGraph graph = three_adds();
  const Devices devices = additive({1000});
  const Lowering lowering(graph, devices, {});
  MemoryEstimate estimate(lowering.problem);
  for (const NodeId node : {NodeId{2}, NodeId{0}, NodeId{1}}) {
    estimate.add(node);
  }
  EXPECT_EQ(estimate.bytes(), 112);
  EXPECT_EQ(exact_memory(graph, devices, all_on(graph, devices, DeviceId{})).memory[DeviceId{}].peak, 112);
  estimate.remove(NodeId{2});
  EXPECT_EQ(estimate.bytes(), 80);
  estimate.remove(NodeId{0});  // The second add, its constant, and the first add's result.
  EXPECT_EQ(estimate.bytes(), 48);
}

TEST(Additive, TheEstimateEqualsACountFromScratch) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const TaskGraph graph = random_graph(12, seed);
    const Devices devices = additive({kUnlimited});
    const Lowering lowering(graph, devices, {});
    MemoryEstimate estimate(lowering.problem);
    IdVector<TaskId, std::size_t> set_of(graph.tasks.size(), 1);
    for (int edit = 0; edit < 60; ++edit) {
      const auto node = static_cast<NodeId>(random() % 12);
      (set_of[lowering.task_of[node]] ^= 1U) == 0 ? estimate.add(node) : estimate.remove(node);
      IdVector<WeightId, std::size_t> weight_set;
      for (const Weight& weight : graph.weights) {
        weight_set.add(set_of[weight.first_user]);
      }
      ASSERT_EQ(estimate.bytes(), additive_sizes(graph, set_of, weight_set, 1).front().peak);
    }
  }
}

TEST(SizeBased, FillsTheSmallestDeviceFirst) {
  // Each layer takes 110, and 10 more where it starts a partition.
  const TaskGraph graph = chain({{100, 10}, {100, 10}, {100, 10}, {100, 10}}, 1);
  EXPECT_EQ(labels(graph, additive({350, 130}), "size_based"), (std::vector{1, 0, 0, 0}));
  EXPECT_EQ(labels(graph, additive({130, 350}), "size_based"), (std::vector{0, 1, 1, 1}));
  EXPECT_EQ(labels(graph, additive({130, 450}), "size_based"), (std::vector{1, 1, 1, 1}));
}

TEST(SizeBased, PacksLeftoversIntoTheRoomThatRemains) {
  const TaskGraph graph = chain({{100, 10}, {170, 10}, {40, 10}}, 1);
  EXPECT_EQ(labels(graph, additive({200, 200}), "size_based"), (std::vector{0, 1, 0}));
  EXPECT_EQ(labels(graph, additive({200}, /*host=*/true), "size_based"), (std::vector{0, 1, 0}));
}

TEST(CostAwareAndKl, CutWhereTheCriticalPathIsShortest) {
  const TaskGraph graph = chain({{200, 50}, {200, 1}, {200, 50}, {200, 50}, {200, 1}}, 1 << 20);
  const Devices devices = additive({800 << 20, 800 << 20});
  EXPECT_EQ(labels(graph, devices, "size_based"), (std::vector{0, 0, 0, 1, 1}));
  EXPECT_EQ(labels(graph, devices, "kl_based"), (std::vector{0, 0, 1, 1, 1}));
  const std::vector<int> merged = labels(graph, devices, "cost_aware");
  EXPECT_TRUE(merged == (std::vector{0, 0, 1, 1, 1}) || merged == (std::vector{1, 1, 0, 0, 0}));
}

TEST(FxStrategies, RefusesWhatTorchFxRefuses) {
  const TaskGraph graph = chain({{100, 10}, {300, 10}, {100, 10}}, 1);
  for (const char* strategy : {"size_based", "cost_aware", "kl_based", "sparse_nn"}) {
    EXPECT_TRUE(fails_with([&] { labels(graph, additive({250, 250, 250}), strategy); },
                           {"one node does not fit: op2 needs 310 B", "has 250 B"}));
    EXPECT_TRUE(fails_with([&] { labels(graph, additive({400}), strategy); },
                           {"too little memory", "at least 530 B", "offer 400 B"}));
    EXPECT_TRUE(fails_with([&] { labels(GraphBuilder(1).finish({}), additive({9}), strategy); }, {"no operators"}));
  }
  EXPECT_TRUE(fails_with([&] { labels(graph, additive({400, 401}), "sparse_nn"); }, {"one size", "sim:1 has 401 B"}));
  EXPECT_TRUE(fails_with([&] { labels(graph, additive({400, 400}), "sparse_nn"); }, {"no embedding tables"}));
  EXPECT_TRUE(fails_with([] { additive({}); }, {"no devices"}));
}

TEST(FxStrategies, GivesVerifiedPlansThatAutoNeverLosesTo) {
  int placed = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    TaskGraph graph = random_graph(6 + (seed % 25), seed);
    graph.tasks[TaskId{2}].allowed = DeviceSet(0b110);
    graph.keep_together.push_back({{TaskId{3}, TaskId{5}}, "a test says so"});
    const auto room = static_cast<Bytes>(50 + (graph.tasks.size() * 30));
    const Devices devices =
        devices_with({room, room + 20, room}, false, seed % 2 == 0 ? MemoryModel::kPeak : MemoryModel::kAdditive);
    StrategyOptions options;
    options.model.time_model = seed % 3 == 0 ? TimeModel::kDataflow : TimeModel::kStages;
    for (const char* strategy : kPartitioners) {
      Placed classic;
      try {
        classic = place(graph, devices, strategy, options);
      } catch (const Error&) {
        continue;
      }
      ++placed;
      verify(graph, devices, classic.placement, cut_into_stages(graph, classic.placement),
             exact_memory(graph, devices, classic.placement).memory);
      if (seed % 3 == static_cast<unsigned>(placed % 3)) {
        const Placed best = checked(graph, devices, "auto", options);
        EXPECT_LE(best.value, classic.value * (1 + 1e-9));
        EXPECT_LE(classic.lower_bound, best.value * (1 + 1e-9));
      }
    }
  }
  EXPECT_GT(placed, 250);
}

/// A dense layer, three tables, and a dense layer that reads them all.
TaskGraph recommender(Bytes dense) {
  GraphBuilder builder(1);
  std::vector<ValueId> features{builder.op({GraphBuilder::input()}, 1, dense)};
  for (const Bytes table : {300, 500, 200}) {
    features.push_back(builder.op({builder.another_input(1)}, 1, table));
    builder.last_task().op = "aten::embedding_bag";
  }
  return builder.finish({builder.op(features, 1, dense)});
}

TEST(SparseNn, PacksTablesAndCopiesTheMergedDensePart) {
  const TaskGraph graph = recommender(20);
  const Placement placement = checked(graph, additive({560, 560, 560}), "sparse_nn", {}).placement;
  EXPECT_EQ(operator_labels(graph, placement), (std::vector{0, 0, 1, 0, 0}));
  const std::vector<Stage> stages = cut_into_stages(graph, placement);
  ASSERT_EQ(stages.size(), 3);
  EXPECT_EQ(stages.back().tasks, (std::vector{TaskId{1}, TaskId{5}}));
  ASSERT_EQ(placement.copies.size(), 1);
  EXPECT_EQ(operator_labels(graph, {placement.copies.front(), {}, {}}), (std::vector{1, 0, 1, 0, 1}));
  EXPECT_TRUE(fails_with([] { labels(recommender(300), additive({560, 560, 560, 560}), "sparse_nn"); },
                         {"copies the dense part", "560 B"}));
}

StrategyOptions maps(const std::vector<std::int64_t>& partitions,
                     std::map<std::int64_t, std::vector<std::int64_t>> devices) {
  StrategyOptions options{.keys = {.partition_to_devices = std::move(devices)}};
  for (std::size_t at = 0; at < partitions.size(); ++at) {
    options.node_to_partition[static_cast<TaskId>(at + 1)] = partitions[at];
  }
  return options;
}

TEST(AotBased, FollowsTheMaps) {
  const TaskGraph graph = three_adds();
  const Placement placement =
      checked(graph, additive({200, 200}), "aot_based", maps({7, 3, 5}, {{7, {1}}, {3, {1}}, {5, {0, 1}}})).placement;
  EXPECT_EQ(operator_labels(graph, placement), (std::vector{1, 1, 0}));
  EXPECT_EQ(cut_into_stages(graph, placement).size(), 3);
  EXPECT_EQ(exact_memory(graph, additive({200, 200}), placement).memory[DeviceId{1}].peak, 112);
}

TEST(AotBased, ChecksTheMaps) {
  TaskGraph graph = three_adds();
  const auto fails = [&](const StrategyOptions& options, std::initializer_list<std::string_view> words) {
    return fails_with([&] { labels(graph, additive({100, 100}), "aot_based", options); }, words);
  };
  EXPECT_TRUE(fails(maps({0, 0}, {{0, {0}}}), {"lacks op3"}));
  EXPECT_TRUE(fails(maps({0, 0, 1}, {{0, {0}}}), {"no device for partition 1"}));
  EXPECT_TRUE(fails(maps({0, 0, 1}, {{0, {0}}, {1, {2}}}), {"device 2, which does not exist"}));
  EXPECT_TRUE(fails(maps({0, 1, 0}, {{0, {0}}, {1, {1}}}), {"cycle"}));
  EXPECT_TRUE(fails(maps({0, 0, 1}, {{0, {0}}, {1, {0}}}), {"on sim:0 need 112 B, and it has 100 B"}));
  EXPECT_TRUE(fails(maps({0, 0, 1}, {{0, {0, 1}}, {1, {1, 0}}}), {"on sim:0 need 112 B"}));
  graph.tasks[TaskId{3}].allowed = DeviceSet(1);
  graph.tasks[TaskId{3}].restriction = "is pinned to sim:0";
  EXPECT_TRUE(fails(maps({0, 0, 1}, {{0, {0}}, {1, {1}}}), {"op3 is in partition 1", "pinned"}));
}

TEST(SaturateHost, CopiesAllStagesToIdleDevicesThatAreLargeEnough) {
  // The partitions take 80 and 48 bytes. The last two devices are one too few, or too small, for a third set.
  const TaskGraph graph = three_adds();
  StrategyOptions options = maps({0, 0, 1}, {{0, {0}}, {1, {1}}});
  options.keys.saturate_host = true;
  const Placement placement = checked(graph, additive({80, 80, 50, 90, 79, 79}), "aot_based", options).placement;
  ASSERT_EQ(placement.copies.size(), 1);
  EXPECT_EQ(operator_labels(graph, {placement.copies.front(), {}, {}}), (std::vector{3, 3, 2}));
}

}  // namespace
}  // namespace cleave::test
