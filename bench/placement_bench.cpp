// Plans a graph of Tarnawski et al.'s placement workloads, and prints the split with its value and lower bound.
//
// usage: placement_bench {latency|throughput} FILE

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "partition/search/solve.h"
#include "support/fail.h"
#include "workload.h"

namespace {

using namespace cleave;

nlohmann::ordered_json split_of(const bench::Workload& workload, const Solution& solution) {
  IdVector<DeviceId, std::vector<std::int64_t>> members(workload.problem.devices.size());
  for (const NodeId node : workload.ids.ids()) {
    members[solution.device_of(node)].push_back(workload.ids[node]);
  }
  nlohmann::ordered_json split{{"fpgas", nlohmann::json::array()}, {"cpus", nlohmann::json::array()}};
  for (const DeviceId id : members.ids()) {
    split[index(id) < workload.accelerators ? "fpgas" : "cpus"].push_back({{"nodes", members[id]}});
  }
  return split;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view objective = argc == 3 ? argv[1] : "";
  if (objective != "latency" && objective != "throughput") {
    std::cerr << "usage: placement_bench {latency|throughput} FILE\n";
    return 2;
  }
  try {
    std::ifstream file(argv[2]);
    if (!file) {
      fail("cannot open {}", argv[2]);
    }
    const bench::Workload workload =
        bench::read_workload(file, objective == "latency" ? Objective::kLatency : Objective::kThroughput);
    const Solved solved = solve(workload.problem);
    if (!solved.solution) {
      fail("{} that fits the devices of {}", solved.lower_bound == kForever ? "there is no split" : "found no split",
           argv[2]);
    }
    nlohmann::ordered_json split = split_of(workload, *solved.solution);
    split["value"] = solved.value;
    split["lower_bound"] = solved.lower_bound;
    std::cout << split << "\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
