#include "cost/evaluate.h"

#include <gtest/gtest.h>

namespace cleave::test {
namespace {

/// A diamond a -> (b, c) -> d. The nodes take 1, 10, 20 and 2, and each tensor takes 3 to send.
Problem diamond(bool blocking) {
  Problem problem;
  problem.devices = IdVector<DeviceId, Problem::Processor>(2, {.blocking = blocking});
  problem.link_costs.assign(4, {.latency = 1, .per_byte = 1});
  problem.nodes = IdVector<NodeId, Problem::Node>(4, {.allowed = DeviceSet(3)});
  IdVector<NodeId, Seconds>& times = problem.times.emplace_back();
  for (const Seconds time : {1, 10, 20, 2}) {
    times.add(time);
  }
  for (const auto& readers : {std::vector{NodeId{1}, NodeId{2}}, {NodeId{3}}, {NodeId{3}}}) {
    problem.tensors.add({static_cast<NodeId>(problem.tensors.size()), 2});
    problem.readers.add_row(readers);
  }
  problem.connect();
  return problem;
}

Solution solution(const std::vector<std::uint32_t>& stages, const std::vector<std::uint32_t>& devices) {
  Solution result;
  for (const std::uint32_t stage : stages) {
    result.stage.add(StageId{stage});
  }
  for (const std::uint32_t device : devices) {
    result.device.add(DeviceId{device});
  }
  return result;
}

TEST(Latency, LetsAsynchronousDevicesOverlap) {
  const Solution b_apart = solution({0, 1, 2, 3}, {0, 1, 0, 0});
  EXPECT_EQ(value_of(diamond(false), b_apart), 1 + 20 + 3 + 2);
  EXPECT_EQ(value_of(diamond(true), b_apart), 1 + 3 + 10 + 20 + 3 + 2);
  // A stage releases its results only when it ends.
  EXPECT_EQ(value_of(diamond(false), solution({0, 1, 0, 2}, {0, 1, 0})), 1 + 20 + 3 + 10 + 3 + 2);
}

TEST(Latency, SendsATensorToADeviceOnce) {
  EXPECT_EQ(value_of(diamond(true), solution({0, 1, 2, 2}, {0, 1, 1})), 33 + 3);
}

TEST(Latency, ByDataflowIsTheLongestPath) {
  Problem problem = diamond(true);
  problem.time_model = TimeModel::kDataflow;
  EXPECT_EQ(value_of(problem, solution({0, 0, 0, 0}, {0})), 1 + 20 + 2);
  EXPECT_EQ(value_of(problem, solution({0, 0, 0, 1}, {0, 1})), 1 + 20 + 3 + 3 + 2);
}

TEST(Throughput, IsTheBusiestDeviceOverAllItsStages) {
  Problem problem = diamond(true);
  problem.objective = Objective::kThroughput;
  EXPECT_EQ(value_of(problem, solution({0, 0, 1, 2}, {0, 1, 0})), 3 + 20);
  EXPECT_EQ(value_of(problem, solution({0, 1, 2, 2}, {0, 1, 0})), 1 + 20 + 3 + 2);
}

}  // namespace
}  // namespace cleave::test
