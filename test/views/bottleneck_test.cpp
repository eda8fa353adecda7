#include "views/bottleneck.h"

#include <gtest/gtest.h>

namespace cleave::test {
namespace {

/// Two stages that compute for 3 and 2 seconds, with 2 KiB sent from the first to the second.
Plan two_stages(const std::string& objective, double sending) {
  Plan plan;
  plan.objective.name = objective;
  plan.devices = {{.name = "a", .device = "sim:0", .memory = {}}, {.name = "b", .device = "sim:1", .memory = {}}};
  plan.stages = {{"stage_0", "a", {0}, 0, {"first"}}, {"stage_1", "b", {1}, 0, {"second"}}};
  plan.nodes = {{.name = "first", .time = 3}, {.name = "second", .time = 2}};
  plan.transfers = {{"input", "input", "stage_0", 4096, 0}, {"first", "stage_0", "stage_1", 2048, sending}};
  return plan;
}

TEST(Bottleneck, IsADeviceWhileItsOperatorsTakeLongest) {
  for (const char* objective : {"latency", "throughput"}) {
    EXPECT_EQ(bottleneck(two_stages(objective, 0)),
              "bottleneck: a, with 60% of the work; its slowest node is first, at 3.00 s");
  }
}

TEST(Bottleneck, IsTheTransfersOfACallOnceTheyTakeLongerThanAnyDevice) {
  EXPECT_EQ(
      bottleneck(two_stages("latency", 5)),
      "bottleneck: transfers, with 50% of the time; the slowest is first, 2.0 KiB from stage_0 to stage_1, at 5.00 s");
}

TEST(Bottleneck, IsTheTransfersOfAPipelinesBusiestDeviceOnceTheyTakeMostOfItsTime) {
  EXPECT_EQ(bottleneck(two_stages("throughput", 6)),
            "bottleneck: the transfers of b, with 75% of its time; the slowest is first, 2.0 KiB from stage_0 to "
            "stage_1, at 6.00 s");
}

}  // namespace
}  // namespace cleave::test
