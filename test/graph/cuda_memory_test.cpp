#include "graph/cuda_memory.h"

#include <gtest/gtest.h>

#include <random>

#include "graph/devices.h"

namespace cleave::test {
namespace {

using cuda::kMebibyte;

Bytes capacity_of_card(Bytes memory) {
  return Devices({device("cuda:0", memory)}, "cpu").capacity(DeviceId{});
}

TEST(CudaMemory, LeavesACardRoomForItsContextAndABudgetNone) {
  EXPECT_EQ(capacity_of_card(64 * kMebibyte), 64 * kMebibyte);
  EXPECT_EQ(capacity_of_card(1500 * kMebibyte), 1024 * kMebibyte);
  EXPECT_EQ(capacity_of_card(12288 * kMebibyte), (12288 - 1024 - 512) * kMebibyte);
  const Devices given({{.device = "cuda:0", .memory = 12288 * kMebibyte, .reserve = 0}}, "cpu");
  EXPECT_EQ(given.capacity(DeviceId{}), 12288 * kMebibyte);
}

TEST(CudaMemory, NamesTheLeastCardThatHasACapacity) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): the test repeats.
  for (int trial = 0; trial < 1000; ++trial) {
    const auto wanted = static_cast<Bytes>(2 + (random() >> (26 + (trial % 12))));
    EXPECT_GE(capacity_of_card(cuda::memory_for(wanted)), wanted);
    EXPECT_LT(capacity_of_card(cuda::memory_for(wanted) - 1), wanted);
  }
}

TEST(CudaMemory, ChargesABlockItsShareOfASegment) {
  EXPECT_EQ(cuda::share_of_segment(512), 512);
  EXPECT_EQ(cuda::share_of_segment(768 << 10), kMebibyte);            // Two fit in 2 MiB.
  EXPECT_EQ(cuda::share_of_segment(8 * kMebibyte), 10 * kMebibyte);   // Two fit in 20 MiB.
  EXPECT_EQ(cuda::share_of_segment(13 * kMebibyte), 14 * kMebibyte);  // It has a segment of its own.
}

}  // namespace
}  // namespace cleave::test
