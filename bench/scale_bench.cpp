// Plans a generated graph of residual blocks on 16 devices, and prints the time and the process's peak memory.
//
// usage: scale_bench NODES [OBJECTIVE [STRATEGY [like|unlike|overflow]]]

#include <sys/resource.h>

#include <chrono>
#include <iostream>
#include <random>

#include "graph/placement.h"
#include "helpers/graphs.h"
#include "partition/strategy.h"

namespace {

using namespace cleave;

constexpr int kDevices = 16;

/// Each operator reads the one before it, and every third also one of the eight before that. Half have weights.
TaskGraph generate(std::size_t nodes) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same graph each time.
  const auto kib = [&](unsigned most) { return static_cast<Bytes>(1 + (random() % most)) << 10; };
  test::GraphBuilder builder(1 << 20);
  std::vector<ValueId> values{test::GraphBuilder::input()};
  while (values.size() <= nodes) {
    std::vector<ValueId> reads{values.back()};
    if (values.size() > 9 && random() % 3 == 0) {
      reads.push_back(values[values.size() - 2 - (random() % 8)]);
    }
    const Bytes output = kib(4096);
    values.push_back(builder.op(reads, output, random() % 2 == 0 ? kib(256) : 0));
    builder.last_step().flops = static_cast<double>(kib(100'000));
  }
  return builder.finish({values.back()});
}

/// Together they have a quarter more than the weights need. With "overflow" they have too little, and the last is the
/// host.
Devices devices_for(const TaskGraph& graph, const std::string& kind) {
  const bool unlike = kind == "unlike";
  Bytes weights = 0;
  for (const Weight& weight : graph.weights) {
    weights += weight.bytes;
  }
  std::vector<Device> devices;
  for (int i = 0; i < kDevices; ++i) {
    const Bytes share = weights / kDevices * (unlike ? 85 + (2 * i) : 100) / (kind == "overflow" ? 125 : 80);
    devices.push_back(device(fmt::format("cuda:{}", i), share + (32 << 20)));
    devices.back().reserve = 0;  // The share is room for tensors.
    devices.back().segments = false;
    devices.back().flops = unlike ? 1e13 * (1 + (i % 4)) : 1e13;
  }
  if (kind == "overflow") {
    devices.back() = device("cpu");
  }
  return {devices, "cpu"};
}

long peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss >> 10;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto argument = [&](std::size_t at, const char* other) {
    return at < arguments.size() ? arguments[at] : other;
  };
  const TaskGraph graph = generate(std::stoul(argument(0, "1000000")));
  const Devices devices = devices_for(graph, argument(3, "like"));
  const long before = peak_mib();
  StrategyOptions options;
  options.overflow = argument(4, "compute") == "stream" ? Overflow::kStream : Overflow::kCompute;
  options.model.objective = argument(1, "latency") == "latency" ? Objective::kLatency : Objective::kThroughput;

  const auto start = std::chrono::steady_clock::now();
  const Placed placed = place(graph, devices, argument(2, "auto"), options);
  const std::vector<Stage> stages = cut_into_stages(graph, placed.placement);
  verify(graph, devices, placed.placement, stages, exact_memory(graph, devices, placed.placement).memory);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  std::cout << fmt::format("{:.2f} s, {} MiB of which the graph takes {}, {} stages, value {:.6g}, over bound {:.4f}\n",
                           seconds, peak_mib(), before, stages.size(), placed.value, placed.value / placed.lower_bound);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
