#include "graph/placement.h"
#include "helpers/errors.h"
#include "helpers/graphs.h"

namespace cleave::test {
namespace {

constexpr TaskId kOp1{1};
constexpr TaskId kOp2{2};
constexpr TaskId kOp3{3};

/// op1 -> op2 -> op3.
class Verify : public testing::Test {
 protected:
  static TaskGraph chain() {
    GraphBuilder builder(1);
    return builder.finish({builder.op({builder.op({builder.op({GraphBuilder::input()}, 1)}, 1)}, 1)});
  }

  void check(const std::vector<Stage>& stages, const MemoryUses& memory = {}) const {
    verify(graph, devices, placement_of(graph, stages), stages, memory);
  }

  TaskGraph graph = chain();
  Devices devices = devices_with({10, 10});
  std::vector<Stage> good{{"a", DeviceId{0}, {kOp1}}, {"b", DeviceId{1}, {kOp2, kOp3}}};
};

TEST_F(Verify, StagesEndWhereTheDeviceChanges) {
  const std::vector<Stage> stages = cut_into_stages(graph, placed(graph, devices, {0, 1, 1}));
  ASSERT_EQ(stages.size(), 2U);
  EXPECT_EQ(stages[0].tasks, good[0].tasks);
  EXPECT_EQ(stages[1].tasks, good[1].tasks);
  EXPECT_EQ(placement_of(graph, stages).order, graph.top_level);
  EXPECT_NO_THROW(check(stages));
}

TEST_F(Verify, RefusesAMissingOrRepeatedNode) {
  EXPECT_TRUE(fails_with([&] { check({good[1]}); }, {"op1 is in no stage"}));
  EXPECT_TRUE(fails_with([&] { check({good[0], good[1], {"c", DeviceId{1}, {kOp3}}}); }, {"op3 is in both b and c"}));
}

TEST_F(Verify, AWeightMayLiveApartFromItsUserUnlessThatNeedsTheOriginal) {
  const WeightId weight = graph.weights.add({"table", 1, kOp1});
  Placement placement = placement_of(graph, good);
  const auto check_with_home = [&](DeviceId home) {
    placement.home[weight] = home;
    verify(graph, devices, placement, good, {});
  };
  EXPECT_NO_THROW(check_with_home(DeviceId{1}));
  EXPECT_TRUE(fails_with([&] { check_with_home(kNone<DeviceId>); }, {"table has no home"}));
  graph.weights[weight].needs_original = true;
  EXPECT_TRUE(fails_with([&] { check_with_home(DeviceId{1}); }, {"table is on sim:1", "op1", "on sim:0"}));
}

TEST_F(Verify, RefusesAStageBeforeItsInputs) {
  EXPECT_TRUE(fails_with([&] { check({good[1], good[0]}); }, {"op2 would run before op1"}));
}

TEST_F(Verify, RefusesToPartWhatMustStayTogether) {
  graph.keep_together.push_back({{kOp1, kOp3}, "the reason"});
  EXPECT_TRUE(fails_with([&] { check(good); }, {"op1 is on sim:0", "op3 is on sim:1", "the reason"}));
}

TEST_F(Verify, RefusesToMoveANodeOffTheCaller) {
  graph.tasks[kOp2].on_caller = true;
  EXPECT_TRUE(fails_with([&] { check(good); }, {"op2 is on sim:1", "on cpu"}));
}

TEST_F(Verify, RefusesOneByteTooMany) {
  EXPECT_NO_THROW(check(good, MemoryUses(2, {.peak = 10})));
  EXPECT_TRUE(fails_with([&] { check(good, MemoryUses(2, {.peak = 11})); }, {"sim:0 would need 11 B"}));
}

}  // namespace
}  // namespace cleave::test
