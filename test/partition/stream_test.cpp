#include "partition/stream/stream.h"

#include "helpers/errors.h"
#include "helpers/placing.h"
#include "helpers/problems.h"

namespace cleave::test {
namespace {

/// Layers with 100 bytes of weights and nothing else, each of which takes 1 s on the device and `on_host` on the host.
struct Layers {
  Layers(std::size_t count, Bytes memory, double bandwidth, Seconds on_host, Overflow overflow = Overflow::kAuto)
      : graph(chain(std::vector<std::pair<Bytes, Bytes>>(count, {100, 0}), /*unit=*/1)),
        devices(devices_with({memory + 1}, /*host=*/true)) {  // One byte is the input's.
    options.overflow = overflow;
    options.model.costs.links = {{.bandwidth = bandwidth}};
    for (const Seconds time : {1.0, on_host}) {
      IdVector<TaskId, Seconds> times(graph.tasks.size(), time);
      times[graph.top_level.front()] = times[graph.top_level.back()] = 0;
      options.model.costs.times.add(times);
    }
  }

  [[nodiscard]] Placed place() const { return checked(graph, devices, "auto", options); }

  TaskGraph graph;
  Devices devices;
  StrategyOptions options;
};

TEST(Streaming, CopiesThatKeepUpWithTheWorkCostNoTime) {
  // A copy takes 1 s, as a layer does. With the first layer resident and two buffers, nothing ever waits.
  const Placed placed = Layers(12, 300, 100, 50).place();
  EXPECT_NEAR(placed.value, 12, 0.02);
  EXPECT_NEAR(placed.lower_bound, placed.value, 1e-6);
  EXPECT_EQ(placed.placement.offloaded.size(), 11);
}

TEST(Streaming, ASlowLinkIsNeverIdleAndTheRestOfTheRoomIsResident) {
  // A copy takes 4 s. Three layers are resident and nine stream: 36 s on the link, and then 1 s for the last layer.
  const Placed placed = Layers(12, 500, 25, 50).place();
  EXPECT_NEAR(placed.value, 37, 0.1);
  EXPECT_EQ(placed.placement.offloaded.size(), 9);
  EXPECT_GE(placed.lower_bound, 8 * 4);  // No plan keeps more than four.
}

TEST(Streaming, AutoComputesOnTheHostWhereThatBeatsTheLinkAndEachWayCanBeForced) {
  const Placed chosen = Layers(12, 300, 10, 2).place();
  EXPECT_TRUE(chosen.placement.offloaded.empty());
  EXPECT_NEAR(chosen.value, 3 + (9 * 2), 0.2);
  const Layers streaming(12, 300, 10, 2, Overflow::kStream);
  EXPECT_EQ(operator_labels(streaming.graph, streaming.place().placement), std::vector(12, 0));
  EXPECT_NEAR(Layers(12, 300, 100, 50, Overflow::kCompute).place().value, 3 + (9 * 50), 0.1);
}

TEST(Streaming, ALayerThatCannotBeStreamedIsRefusedWithWhatItLacks) {
  EXPECT_TRUE(fails_with([] { static_cast<void>(Layers(3, 90, 100, 50, Overflow::kStream).place()); },
                         {"even with its weights streamed", "(10 bytes)", "overflow to auto"}));
  EXPECT_NO_THROW(static_cast<void>(Layers(3, 100, 100, 50, Overflow::kStream).place()));
}

TEST(Streaming, TwoDevicesUseBothTheirLinks) {
  Layers layers(24, 300, 25, 50, Overflow::kStream);
  layers.devices = devices_with({301, 301}, /*host=*/true);
  layers.options.model.costs.times.add(layers.options.model.costs.times[DeviceId{1}]);
  layers.options.model.costs.times[DeviceId{1}] = layers.options.model.costs.times[DeviceId{}];
  // One link after the other would need 4 s for each of at least 18 layers.
  EXPECT_LT(layers.place().value, 0.75 * 18 * 4);
}

TEST(Streaming, AFullHostLeavesTheRestInTheFileIfThereIsOne) {
  constexpr Bytes kLayer = Bytes{64} << 20;
  TaskGraph graph = chain(std::vector<std::pair<Bytes, Bytes>>(10, {64, 0}));
  const Devices devices({device("sim:0", (3 * kLayer) + (1 << 20)), device("cpu", (3 * kLayer) + (20 << 20))}, "cpu");
  const StrategyOptions options{.overflow = Overflow::kStream};
  EXPECT_TRUE(fails_with([&] { checked(graph, devices, "auto", options); }, {"do not fit the host", "path"}));
  for (Weight& weight : graph.weights) {
    weight.is_mapped = true;
  }
  const Placement placement = checked(graph, devices, "auto", options).placement;
  EXPECT_EQ(placement.offloaded.size() - placement.in_file.size(), 3);
}

/// The least value over all labels and all homes, in program order.
Seconds best_of_all_homes(const TaskGraph& graph, const Devices& devices, const CostModel& model) {
  Seconds best = kForever;
  IdVector<TaskId, DeviceId> labels(graph.tasks.size() - 2);
  Homes homes(graph.weights.size());
  for_each_choice(labels, devices.size(), [&] {
    std::vector<int> numbers;
    std::ranges::transform(labels, std::back_inserter(numbers), [](DeviceId id) { return static_cast<int>(id); });
    for_each_choice(homes, 2, [&] {
      Placement placement = placed(graph, devices, numbers);
      for (const WeightId id : homes.ids()) {
        placement.home[id] = homes[id] == DeviceId{} ? placement.home[id] : devices.host();
        placement.offloaded.insert(id);
      }
      const Placed own = schedule_fetches(graph, {}, devices, model, std::move(placement));
      if (within_memory(devices, exact_memory(graph, devices, own.placement).memory)) {
        best = std::min(best, own.value);
      }
    });
  });
  return best;
}

TEST(Streaming, NoBoundIsAboveTheOptimumOfBruteForceAndPlansComeNearIt) {
  constexpr unsigned kSeeds = 120;
  double gaps = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const bool has_two = seed % 4 == 0;
    const TaskGraph graph = random_graph(has_two ? 3 : 4, seed);
    const Bytes memory = 90 + (seed * 37 % 110);
    const Devices devices = devices_with(std::vector(has_two ? 2 : 1, memory), /*host=*/true);
    StrategyOptions options;
    options.model.objective = seed % 5 == 0 ? Objective::kThroughput : Objective::kLatency;
    options.model.costs.links = {{.bandwidth = 2e4 * static_cast<double>(1U << (seed % 9)), .latency = 1e-6}};
    const Seconds best = best_of_all_homes(graph, devices, options.model);
    EXPECT_LE(offloading_bound(graph, devices, options.model, 1.5 * best), best * (1 + 1e-9));
    gaps += std::log(std::max(checked(graph, devices, "auto", options).value / best, 1.0));
  }
  EXPECT_LT(std::exp(gaps / kSeeds), 1.05);
}

}  // namespace
}  // namespace cleave::test
