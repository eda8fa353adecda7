#include "cost/memory.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "helpers/graphs.h"

namespace cleave::test {
namespace {

constexpr DeviceId kFirst{0};
constexpr DeviceId kSecond{1};

ExactMemory measure(const TaskGraph& graph, const std::vector<int>& labels) {
  const Devices devices = devices_with({kUnlimited, kUnlimited});
  return exact_memory(graph, devices, placed(graph, devices, labels));
}

TEST(Memory, PeakIsWeightsPlusTheMostThatIsLive) {
  GraphBuilder builder(10);
  const ValueId a = builder.op({GraphBuilder::input()}, 100, /*weight=*/1000);  // 10 + 100 live
  const ValueId b = builder.op({a}, 50, 0, /*workspace=*/7);                    // 100 + 50 + 7
  const MemoryUse use = measure(builder.finish({builder.op({b}, 20)}), {0, 0, 0}).memory[kFirst];
  EXPECT_EQ(use.weights, 1000);
  EXPECT_EQ(use.workspace, 7);
  EXPECT_EQ(use.peak, 1157);
}

TEST(Memory, AWeightCountsOnItsHomeAndIsCopiedToAReaderElsewhere) {
  GraphBuilder builder(10);
  const TaskGraph graph = builder.finish({builder.op({GraphBuilder::input()}, 20, /*weight=*/1000)});
  for (const MemoryModel model : {MemoryModel::kPeak, MemoryModel::kAdditive}) {
    const Devices devices = devices_with({kUnlimited, kUnlimited}, /*host=*/false, model);
    Placement placement = placed(graph, devices, {0});
    placement.home[WeightId{}] = kSecond;
    const ExactMemory used = exact_memory(graph, devices, placement);
    EXPECT_EQ(used.memory[kFirst].weights, 0);
    EXPECT_EQ(used.memory[kFirst].peak, 10 + 1000 + 20);
    EXPECT_EQ(used.memory[kSecond].weights, 1000);
    EXPECT_EQ(used.transfers.size(), 3);  // The input, the weight and the result.
  }
}

TEST(Memory, AViewKeepsItsWholeBaseAliveButTravelsAlone) {
  GraphBuilder builder(0);
  const ValueId slice = builder.view(builder.op({GraphBuilder::input()}, 100), 10);
  const TaskGraph graph = builder.finish({builder.op({slice}, 30)});
  EXPECT_EQ(measure(graph, {0, 0, 0}).memory[kFirst].peak, 130);
  EXPECT_EQ(measure(graph, {0, 0, 1}).memory[kSecond].peak, 40);
  EXPECT_EQ(measure(graph, {0, 1, 1}).memory[kSecond].peak, 130);
}

TEST(Memory, AValueGoesToADeviceOnce) {
  GraphBuilder builder(1);
  const ValueId shared = builder.op({GraphBuilder::input()}, 100);
  const ValueId first = builder.op({shared}, 1);
  const ExactMemory used = measure(builder.finish({builder.op({shared, first}, 1)}), {0, 1, 1});
  EXPECT_EQ(std::ranges::count(used.transfers, shared, &Transfer::value), 1);
  EXPECT_EQ(used.memory[kSecond].peak, 102);
}

TEST(Memory, ATiedWeightCountsOnceAndIsSentToOtherDevices) {
  GraphBuilder builder(0);
  const ValueId hidden = builder.op({GraphBuilder::input()}, 1, /*weight=*/1000);
  const TaskGraph graph = builder.finish({builder.op({hidden, builder.last_weight()}, 1)});
  EXPECT_EQ(measure(graph, {0, 0}).memory[kFirst].peak, 1002);
  EXPECT_EQ(measure(graph, {0, 1}).memory[kSecond].weights, 0);
  EXPECT_EQ(measure(graph, {0, 1}).memory[kSecond].peak, 1002);
}

TEST(Memory, CudaRoundsEachAllocationUp) {
  GraphBuilder builder(1);
  const TaskGraph graph = builder.finish({builder.op({GraphBuilder::input()}, 513, /*weight=*/4)});
  const Devices devices({device("cuda:0", "64MiB")}, "cpu");
  EXPECT_EQ(exact_memory(graph, devices, placed(graph, devices, {0})).memory[kFirst].peak, 512 + 1024 + 512);
}

}  // namespace
}  // namespace cleave::test
