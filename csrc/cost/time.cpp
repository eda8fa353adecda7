#include "cost/time.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/fail.h"

namespace cleave {
namespace {

constexpr Rates kHost{1e11, 2e10, 2e-6, true};
constexpr Rates kAccelerator{1e13, 5e11, 5e-6};
constexpr LinkCost kNominalLink{1e-5, 1 / 1.2e10};
constexpr LinkCost kNominalNetwork{1e-4, 1 / 1.2e9};

Seconds step_time(const TaskGraph& graph, const Step& step, Rates rates) {
  if (step.untaken || graph.tasks[step.task].kind != TaskKind::kCompute) {
    return 0;
  }
  const Bytes moved = bytes_moved(graph, step) + (rates.fuses ? 0 : step.unfused_traffic);
  const Seconds work = std::max(step.flops / (rates.flops * (rates.fuses ? step.fused_speed : 1)),
                                static_cast<double>(moved) / rates.bytes);
  const double calls = 1 + (rates.fuses ? 0 : step.unfused_calls);
  return work > 0 ? (calls * rates.call) + work : 0;
}

/// The devices that one end of a link names. An empty name means all of them.
DeviceSet ends(const Devices& devices, const std::string& name) {
  if (name.empty()) {
    return DeviceSet().set();
  }
  const DeviceId id = devices.find(name);
  if (id == kNone<DeviceId>) {
    fail("a link names '{}', which is not among the devices\n  they are: {}", name,
         fmt::join(devices.offered_names(), ", "));
  }
  return DeviceSet().set(index(id));
}

void lay(const Devices& devices, const std::vector<Link>& links, std::vector<LinkCost>& link_costs) {
  std::vector<int> firmness(link_costs.size(),
                            -1);  // The most specific link wins: by named ends, then by direction.
  for (const Link& link : links) {
    if (!(link.bandwidth >= 1) || !(link.latency >= 0 && link.latency < kLongestTime)) {
      fail("a link has the bandwidth {} and the latency {}\n  give bytes a second, such as 12e9, and seconds",
           link.bandwidth, link.latency);
    }
    const DeviceSet senders = ends(devices, link.from);
    const DeviceSet receivers = ends(devices, link.to);
    const int named = (link.from.empty() ? 0 : 2) + (link.to.empty() ? 0 : 2);
    for (std::size_t pair = 0; pair < link_costs.size(); ++pair) {
      const std::size_t from = pair / devices.size();
      const std::size_t to = pair % devices.size();
      const int firm = senders[from] && receivers[to] ? named + 1 : senders[to] && receivers[from] ? named : -2;
      if (from != to && firm >= firmness[pair]) {
        firmness[pair] = firm;
        link_costs[pair] = {link.latency, 1 / link.bandwidth};
      }
    }
  }
}

}  // namespace

bool Costs::knows(const Devices& devices, DeviceId id) const {
  return devices[id].flops || devices[id].bandwidth || has_times(id);
}

Rates rates_of(const Device& device) {
  const Rates nominal = device.device == "cpu" ? kHost : kAccelerator;
  return {device.flops.value_or(nominal.flops), device.bandwidth.value_or(nominal.bytes), nominal.call, nominal.fuses};
}

Bytes bytes_moved(const TaskGraph& graph, const Step& step) {
  if (step.traffic > 0) {
    return step.traffic;
  }
  Bytes written = 0;
  for (const ValueId value : step.makes) {
    written += graph.values[value].storage;
  }
  Bytes read = 0;
  for (const Use& use : step.uses) {
    read += use.kind == Use::Kind::kRead ? graph.values[use.value].bytes : 0;
  }
  if (written == 0 && graph.tasks[step.task].op.ends_with('_') && !step.uses.empty()) {
    written = graph.values[step.uses.front().value].bytes;  // In place.
  }
  return written == 0 ? 0 : written + read;  // A view moves nothing.
}

IdVector<TaskId, Seconds> roofline(const TaskGraph& graph, Rates rates) {
  IdVector<TaskId, Seconds> times(graph.tasks.size());
  for (const Step& step : graph.steps) {
    times[step.task] += step_time(graph, step, rates);
  }
  return times;
}

IdVector<TaskId, Seconds> task_times(const TaskGraph& graph, const Devices& devices, const Costs& costs, DeviceId id) {
  IdVector<TaskId, Seconds> times = roofline(graph, rates_of(devices[id]));
  for (const TaskId task : times.ids()) {
    const bool is_given = costs.has_times(id) && costs.times[id][task] >= 0;
    times[task] = (is_given ? costs.times[id][task] : times[task]) * graph.tasks[task].frequency;
  }
  return times;
}

std::vector<LinkCost> link_costs_of(const Devices& devices, const Costs& costs) {
  std::vector<LinkCost> link_costs;
  for (const DeviceId from : devices.ids()) {
    for (const DeviceId to : devices.ids()) {
      const LinkCost within_a_rank = devices[from].device == devices[to].device ? LinkCost() : kNominalLink;
      link_costs.push_back(devices[from].rank == devices[to].rank ? within_a_rank : kNominalNetwork);
    }
  }
  lay(devices, costs.measured_links, link_costs);
  lay(devices, costs.links, link_costs);
  return link_costs;
}

Seconds transfer_time(const TaskGraph& graph, const std::vector<Transfer>& transfers) {
  Seconds total = 0;
  for (const Transfer& transfer : transfers) {
    total += kNominalLink.time(static_cast<double>(graph.values[transfer.value].bytes));
  }
  return total;
}

}  // namespace cleave
