#pragma once

#include <random>

#include "cost/memory.h"
#include "helpers/graphs.h"

namespace cleave::test {

/// A random model, with devices that are 1% larger than a known placement needs.
struct TightModel {
  TaskGraph graph;
  Devices devices;
};

/// By seed, the model is a stack of residual blocks, one with a tied head, a decoder that returns its keys and values,
/// or tables that feed a stack. Its blocks are cut in order over shuffled devices, or else each goes to any device.
inline TightModel tight_model(unsigned seed) {
  enum Family : std::uint8_t { kStack, kTied, kDecoder, kTables };
  std::mt19937 random(seed);
  const auto between = [&](Bytes least, Bytes most) {
    return least + static_cast<Bytes>(random() % (most - least + 1));
  };
  const auto family = static_cast<Family>(seed % 4);
  const auto count = static_cast<int>(between(2, 6));
  const Bytes width = between(1, 40) << 10;
  const bool is_uniform = random() % 2 == 0;
  const auto weight = [&](Bytes scale) { return (is_uniform ? scale : between(scale / 4, 2 * scale)) << 10; };

  GraphBuilder builder(64);
  std::vector<int> labels;
  const auto op = [&](int device, const std::vector<ValueId>& inputs, Bytes output, Bytes weights) {
    labels.push_back(device);
    const ValueId value = builder.op(inputs, output, weights);
    builder.last_step().flops = static_cast<double>(weights) * 32;
    return value;
  };
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> places(between(count, 16));
  for (int at = 0; at < count; ++at) {
    std::swap(order[at], order[between(0, at)]);
  }
  std::ranges::generate(places, [&] { return static_cast<int>(between(0, count - 1)); });
  if (random() % 3 > 0) {
    std::ranges::sort(places);
  }

  std::vector<ValueId> results;
  for (Bytes tables = family == kTables ? between(4, 26) : 0; tables > 0; --tables) {
    results.push_back(
        op(static_cast<int>(between(0, count - 1)), {GraphBuilder::input()}, width / 8, between(100, 8000) << 10));
  }
  results.push_back(GraphBuilder::input());
  ValueId stream = op(order[places.front()], std::exchange(results, {}), width, weight(1000));
  const ValueId table = builder.last_weight();
  for (const int place : places) {
    const int device = order[place];
    const ValueId keys = op(device, {op(device, {stream}, width, 512)}, 2 * width, weight(192));
    if (family == kDecoder) {
      results.push_back(op(device, {keys}, 8 * width, 0));
    }
    stream = op(device, {stream, op(device, {keys}, width, weight(64))}, width, 0);
    const ValueId inner = op(device, {op(device, {stream}, 4 * width, weight(256))}, 4 * width, 0);
    stream = op(device, {stream, op(device, {inner}, width, weight(256))}, width, 0);
  }
  results.push_back(family == kTied ? op(order[places.front()], {stream, table}, 10 * width, 0)
                                    : op(order[places.back()], {stream}, width, weight(300)));
  TaskGraph graph = builder.finish(results);

  const Devices roomy = devices_with(std::vector(count, kUnlimited));
  const IdVector<DeviceId, Bytes> used = peaks(graph, roomy, placed(graph, roomy, labels));
  std::vector<Bytes> limits;
  for (const DeviceId id : roomy.offered()) {
    limits.push_back(std::max<Bytes>(used[id] + (used[id] / 100), 1));
  }
  return {std::move(graph), devices_with(limits)};
}

}  // namespace cleave::test
