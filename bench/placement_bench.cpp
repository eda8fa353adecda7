// Plans a graph of Tarnawski et al.'s placement workloads, and prints the split with its value and lower bound.
//
// usage: placement_bench {latency|throughput} FILE

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "host_pool.h"
#include "partition/search/solve.h"
#include "support/fail.h"
#include "workload.h"

namespace {

using namespace cleave;

/// The hosts that stand in for a pool, if one leaves the split this far from its bound.
constexpr std::size_t kLargerPool = 4;
constexpr double kWorthMoreHosts = 1.01;

struct Split {
  bench::Workload workload;
  NodeLabels labels;
  Seconds value;
  Seconds lower_bound;
};

Split plan_file(const char* path, Objective objective, std::size_t pool) {
  std::ifstream file(path);
  if (!file) {
    fail("cannot open {}", path);
  }
  bench::Workload workload = bench::read_workload(file, objective, pool);
  const Solved solved = solve(workload.problem);
  if (!solved.solution) {
    fail("{} that fits the devices of {}", solved.lower_bound == kForever ? "there is no split" : "found no split",
         path);
  }
  return {std::move(workload), solved.solution->labels(), solved.value, solved.lower_bound};
}

Split plan_with_pool(const char* path) {
  Split split = plan_file(path, Objective::kLatency, 1);
  split.value = bench::pooled_latency(split.workload, split.labels);
  split.lower_bound = bench::pooled_bound(split.workload, split.value);
  if (split.value > kWorthMoreHosts * split.lower_bound) {
    NodeLabels labels = plan_file(path, Objective::kLatency, kLargerPool).labels;
    for (DeviceId& label : labels) {  // Back to the one host that stands for all.
      label = std::min(label, static_cast<DeviceId>(split.workload.accelerators));
    }
    labels = bench::anneal_with_pool(split.workload, std::move(labels));
    if (const Seconds value = bench::pooled_latency(split.workload, labels); value < split.value) {
      split.labels = std::move(labels);
      split.value = value;
    }
  }
  return split;
}

nlohmann::ordered_json to_json(const Split& split) {
  const bench::Workload& workload = split.workload;
  IdVector<DeviceId, std::vector<std::int64_t>> members(workload.problem.devices.size());
  for (const NodeId node : workload.ids.ids()) {
    members[split.labels[node]].push_back(workload.ids[node]);
  }
  nlohmann::ordered_json json{{"fpgas", nlohmann::json::array()}, {"cpus", nlohmann::json::array()}};
  for (const DeviceId id : members.ids()) {
    json[index(id) < workload.accelerators ? "fpgas" : "cpus"].push_back({{"nodes", members[id]}});
  }
  json["value"] = split.value;
  json["lower_bound"] = split.lower_bound;
  return json;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view objective = argc == 3 ? argv[1] : "";
  if (objective != "latency" && objective != "throughput") {
    std::cerr << "usage: placement_bench {latency|throughput} FILE\n";
    return 2;
  }
  try {
    std::cout << to_json(objective == "latency" ? plan_with_pool(argv[2])
                                                : plan_file(argv[2], Objective::kThroughput, 0))
              << "\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
