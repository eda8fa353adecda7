// Runs strategies under torch.fx's cost model on a graph from standard input, for bench/strategies.py.
// Prints, for each strategy, its partitions and the seconds that it took, or its refusal.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "helpers/graphs.h"
#include "partition/strategy.h"
#include "plan/parts.h"

namespace {

using namespace cleave;
using Json = nlohmann::json;

constexpr int kRepeats = 5;

/// Operators are tasks 1, 2 and so on. A node without `reads` is an input.
TaskGraph graph_of(const Json& nodes, IdVector<TaskId, Seconds>& times) {
  test::GraphBuilder builder(0);
  std::vector<ValueId> values;
  times.add(0);
  for (const Json& node : nodes) {
    if (!node.contains("reads")) {
      values.push_back(builder.another_input(node["output"]));
      continue;
    }
    std::vector<ValueId> reads;
    for (const std::size_t read : node["reads"]) {
      reads.push_back(values[read]);
    }
    values.push_back(builder.op(reads, node["output"], node["weights"]));
    builder.last_task().op = node["op"];
    times.add(node["time"]);
  }
  times.add(0);
  return builder.finish({values.back()});
}

Json run(const TaskGraph& graph, const Devices& devices, const std::string& strategy, const StrategyOptions& options) {
  std::vector<double> seconds;
  Placed placed;
  for (int repeat = 0; repeat < (strategy == "auto" ? 1 : kRepeats); ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    placed = place(graph, devices, strategy, options);
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  const std::vector<Stage> stages = cut_into_stages(graph, placed.placement);
  const std::vector<Plan::Stage> described = describe_stages(graph, devices, placed.placement, stages);
  Json partitions = Json::array();
  for (std::size_t at = 0; at < stages.size(); ++at) {
    partitions.push_back({{"tasks", stages[at].tasks},
                          {"devices", described[at].logical_device_ids},
                          {"size", described[at].size_bytes}});
  }
  return {{"partitions", partitions}, {"seconds", seconds[seconds.size() / 2]}, {"lower_bound", placed.lower_bound}};
}

}  // namespace

int main() try {
  const Json job = Json::parse(std::cin);
  std::vector<Device> offered;
  for (const Bytes memory : job["devices"]) {
    offered.push_back(device(fmt::format("sim:{}", offered.size()), memory));
  }
  const Devices devices(offered, "cpu", MemoryModel::kAdditive);
  IdVector<TaskId, Seconds> times;
  const TaskGraph graph = graph_of(job["nodes"], times);
  StrategyOptions options;
  options.model.time_model = TimeModel::kDataflow;
  options.model.costs.times = IdVector<DeviceId, IdVector<TaskId, Seconds>>(devices.size(), times);
  // torch.fx charges nothing for the model's inputs and results.
  options.model.costs.links = {{.bandwidth = job["rate"]}, {.from = "cpu", .bandwidth = kForever}};

  Json results;
  for (const std::string strategy : job["strategies"]) {
    try {
      results[strategy] = run(graph, devices, strategy, options);
    } catch (const Error& error) {
      results[strategy] = {{"refusal", error.what()}};
    }
  }
  std::cout << results << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
