#include "views/bottleneck.h"

#include <fmt/format.h>

#include <algorithm>

#include "plan/modules.h"
#include "support/text.h"

namespace cleave {
namespace {

/// Where the time of one device, or of all, goes.
struct Load {
  Seconds computing = 0;
  Seconds transferring = 0;
  Seconds waiting = 0;  ///< For fetches.
  const Plan::Node* slowest_node = nullptr;
  const Plan::Transfer* slowest_transfer = nullptr;

  [[nodiscard]] Seconds total() const { return computing + transferring + waiting; }

  void add(const Plan::Node& node) {
    computing += node.time;
    waiting += node.wait;
    if (node.time > (slowest_node == nullptr ? 0 : slowest_node->time)) {
      slowest_node = &node;
    }
  }

  void add(const Plan::Transfer& transfer) {
    transferring += transfer.time;
    if (transfer.time > (slowest_transfer == nullptr ? 0 : slowest_transfer->time)) {
      slowest_transfer = &transfer;
    }
  }
};

/// By device. As in a stage's time, a transfer counts for its receiver, and a result for its sender.
std::vector<Load> loads_of(const Plan& plan) {
  std::vector<Load> loads(plan.devices.size() + 1);  // The last is for stages on a device that the plan does not list.
  const Located located = locate(plan);
  for (std::size_t i = 0; i < located.nodes.size(); ++i) {
    loads[device_of(plan, located.leaves[i].label)].add(*located.nodes[i]);
  }
  std::unordered_map<std::string_view, std::size_t> devices;
  for (std::size_t stage = 0; stage < plan.stages.size(); ++stage) {
    devices[plan.stages[stage].name] = device_of(plan, stage);
  }
  for (const Plan::Transfer& transfer : plan.transfers) {
    const auto found = devices.find(transfer.to == "output" ? transfer.from : transfer.to);
    loads[found == devices.end() ? plan.devices.size() : found->second].add(transfer);
  }
  loads.pop_back();
  return loads;
}

std::string describe(const Plan::Transfer& transfer) {
  return fmt::format("the slowest is {}, {} from {} to {}, at {}", transfer.value, format_bytes(transfer.bytes),
                     transfer.from, transfer.to, format_seconds(transfer.time));
}

}  // namespace

std::string bottleneck(const Plan& plan) {
  const std::vector<Load> loads = loads_of(plan);
  Load all;
  for (const Load& load : loads) {
    all.computing += load.computing;
    all.waiting += load.waiting;
  }
  for (const Plan::Transfer& transfer : plan.transfers) {
    all.add(transfer);
  }
  if (loads.empty() || all.total() <= 0) {
    return "";
  }
  const auto busiest = std::ranges::max_element(loads, {}, &Load::total);
  const std::string& device = plan.devices[busiest - loads.begin()].name;

  if (busiest->waiting > std::max(busiest->computing, busiest->transferring)) {
    return fmt::format("bottleneck: the {} {}, which waits for weights {:.0f}% of its time",
                       plan.devices[busiest - loads.begin()].device == "cpu" ? "file's reads for" : "link to", device,
                       100 * busiest->waiting / busiest->total());
  }
  // Only the busiest device limits the throughput, while each transfer adds to the latency.
  if (plan.objective.name == "throughput") {
    if (busiest->slowest_transfer != nullptr && busiest->transferring > busiest->computing) {
      return fmt::format("bottleneck: the transfers of {}, with {:.0f}% of its time; {}", device,
                         100 * busiest->transferring / busiest->total(), describe(*busiest->slowest_transfer));
    }
  } else if (all.slowest_transfer != nullptr &&
             all.transferring > std::ranges::max(loads, {}, &Load::computing).computing) {
    return fmt::format("bottleneck: transfers, with {:.0f}% of the time; {}", 100 * all.transferring / all.total(),
                       describe(*all.slowest_transfer));
  }
  if (busiest->slowest_node == nullptr) {
    return "";
  }
  return fmt::format("bottleneck: {}, with {:.0f}% of the work; its slowest node is {}, at {}", device,
                     100 * busiest->total() / all.total(), busiest->slowest_node->name,
                     format_seconds(busiest->slowest_node->time));
}

}  // namespace cleave
