#include <algorithm>
#include <random>

#include "core/verify.h"
#include "cost/memory.h"
#include "partition/strategy.h"
#include "support/errors.h"
#include "support/graphs.h"

namespace cleave::test {
namespace {

constexpr Bytes kMiB = 1 << 20;

/// A chain of operators, each given as its weight and its output in MiB.
TaskGraph chain(const std::vector<std::pair<Bytes, Bytes>>& layers) {
  GraphBuilder builder(kMiB);
  ValueId value = GraphBuilder::input();
  for (const auto& [weight, output] : layers) {
    value = builder.op({value}, output * kMiB, weight * kMiB);
  }
  return builder.finish({value});
}

/// The verified device of each operator.
std::vector<int> fill(const TaskGraph& graph, const Devices& devices) {
  const Placement placement = place_by_filling(graph, devices);
  verify(graph, devices, placement, segment(graph, placement), footprint(graph, devices, placement).memory);
  std::vector<int> labels;
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].kind == TaskKind::kCompute) {
      labels.push_back(static_cast<int>(placement.device[id]));
    }
  }
  return labels;
}

TEST(Fill, UsesOneDeviceWhenOneIsEnough) {
  EXPECT_EQ(fill(chain({{10, 1}, {10, 1}}), devices_with({15 * kMiB, 30 * kMiB})), (std::vector{1, 1}));
}

TEST(Fill, CutsWhereLittleCrosses) {
  // The first device could take four layers, but only 1 MiB crosses after the third.
  const TaskGraph graph = chain({{20, 9}, {20, 9}, {20, 1}, {20, 9}, {20, 9}, {20, 1}});
  EXPECT_EQ(fill(graph, devices_with({100 * kMiB, 100 * kMiB})), (std::vector{0, 0, 0, 1, 1, 1}));
}

TEST(Fill, GivesTheHostOnlyTheOverflow) {
  const Devices devices = devices_with({35 * kMiB}, /*host=*/true);
  EXPECT_EQ(fill(chain({{10, 1}, {10, 1}, {10, 1}, {10, 1}, {0, 1}, {10, 1}}), devices),
            (std::vector{0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(fill(chain({{99, 1}, {10, 1}, {10, 1}}), devices), (std::vector{1, 0, 0}));
  EXPECT_EQ(fill(chain({{10, 1}, {99, 1}, {10, 1}}), devices), (std::vector{0, 1, 0}));
}

TEST(Fill, ReturnsToATiedWeightRatherThanSendIt) {
  GraphBuilder builder(1);
  const ValueId embedded = builder.op({GraphBuilder::input()}, kMiB, 50 * kMiB);
  const ValueId table = builder.last_weight();
  const ValueId hidden = builder.op({embedded}, kMiB, 60 * kMiB);
  const TaskGraph graph = builder.finish({builder.op({hidden, table}, kMiB)});
  EXPECT_EQ(fill(graph, devices_with({70 * kMiB, 70 * kMiB, 70 * kMiB})), (std::vector{0, 1, 0}));
}

TEST(Fill, PacksTablesThatProgramOrderCannot) {
  // Only 30 + 70 and 40 + 60 fit.
  const std::vector<int> labels =
      fill(chain({{30, 1}, {40, 1}, {60, 1}, {70, 1}}), devices_with({103 * kMiB, 103 * kMiB}));
  EXPECT_EQ(labels[0], labels[3]);
  EXPECT_EQ(labels[1], labels[2]);
}

TEST(Fill, SaysWhatIsNeededAndOffered) {
  // The second layer needs 30 + 1 + 2 MiB, which is 13 MiB more than a device has.
  EXPECT_TRUE(
      fails_with([] { fill(chain({{5, 1}, {30, 2}}), devices_with({20 * kMiB, 20 * kMiB})); },
                 {"one node does not fit: op2 needs 33.0 MiB", "needs 38.0 MiB", "offer 40.0 MiB", "13.0 MiB more"}));
  EXPECT_TRUE(fails_with([] { fill(chain({{15, 1}, {16, 1}, {15, 1}}), devices_with({20 * kMiB, 20 * kMiB})); },
                         {"no placement fits", "needs 48.0 MiB", "offer 40.0 MiB", "op2 needs 18.0 MiB"}));
}

TEST(Fill, FitsWheneverSomeTwoCutsOfTheProgramDo) {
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
        const MemoryUses memory = footprint(graph, roomy, placed(graph, roomy, labels)).memory;
        least =
            std::min(least, std::max({memory[DeviceId{0}].peak, memory[DeviceId{1}].peak, memory[DeviceId{2}].peak}));
      }
    }
    EXPECT_NO_THROW(fill(graph, devices_with({least, least, least})));
  }
}

TEST(Single, TakesTheFirstDeviceThatHoldsEverything) {
  const TaskGraph graph = chain({{10, 1}, {10, 1}});
  EXPECT_EQ(place_on_single(graph, devices_with({21 * kMiB, 22 * kMiB})).device[TaskId{1}], DeviceId{1});
  EXPECT_TRUE(fails_with([&] { place_on_single(graph, devices_with({21 * kMiB})); }, {"22.0 MiB", "21.0 MiB"}));
}

}  // namespace
}  // namespace cleave::test
