#include <cleave/plan.h>
#include <fmt/format.h>

#include <algorithm>
#include <ostream>

#include "core/text.h"
#include "report/table.h"

namespace cleave {
namespace {

/// A node's module, or its operator if it has none.
std::string short_name(const std::string& node) {
  constexpr std::size_t kWidth = 24;
  const std::string name = node.substr(0, node.rfind('/'));
  return name.size() <= kWidth ? name : "..." + name.substr(name.size() - kWidth + 3);
}

std::string device_table(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{{"device", "weights", "workspace", "peak", "limit", "used"}};
  for (const Plan::Device& device : plan.devices) {
    rows.push_back(
        {device.name.starts_with(device.device) ? device.name : fmt::format("{} ({})", device.name, device.device),
         format_bytes(device.weight_bytes), format_bytes(device.workspace_bytes), format_bytes(device.peak_bytes),
         "none", ""});
    if (const Bytes limit = device.memory.value_or(0) - device.reserve; limit > 0) {
      rows.back()[4] = format_bytes(limit);
      rows.back()[5] =
          fmt::format("{:.0f}%", 100.0 * static_cast<double>(device.peak_bytes) / static_cast<double>(limit));
    }
  }
  return format_table("lrrrrr", rows);
}

std::string stage_table(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{{"stage", "device", "nodes", "receives", "from", "to"}};
  for (const Plan::Stage& stage : plan.stages) {
    Bytes received = 0;
    for (const Plan::Transfer& transfer : plan.transfers) {
      received += transfer.to == stage.name ? transfer.bytes : 0;
    }
    const std::size_t ways = stage.logical_device_ids.size();
    rows.push_back({stage.name, ways > 1 ? fmt::format("{} +{}", stage.device, ways - 1) : stage.device,
                    std::to_string(stage.nodes.size()), format_bytes(received),
                    stage.nodes.empty() ? "" : short_name(stage.nodes.front()),
                    stage.nodes.empty() ? "" : short_name(stage.nodes.back())});
  }
  return format_table("llrrll", rows);
}

std::string objective_line(const Plan::Objective& objective) {
  const std::string value = fmt::format("{} {}", objective.name == "throughput" ? "busiest device" : "latency",
                                        format_seconds(objective.value));
  return objective.lower_bound >= objective.value
             ? fmt::format("estimated {}, the least possible\n", value)
             : fmt::format("estimated {}; no plan gets below {}\n", value, format_seconds(objective.lower_bound));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  if (plan.stages.empty()) {
    return out << "no stages: the module has no operators\n";
  }
  Bytes sent = 0;
  for (const Plan::Transfer& transfer : plan.transfers) {
    sent += transfer.bytes;
  }
  out << device_table(plan) << "\n" << stage_table(plan) << "\n";
  out << fmt::format("{}, {} of {} in all\n", count_of(plan.stages.size(), "stage"),
                     count_of(plan.transfers.size(), "transfer"), format_bytes(sent));
  if (!plan.groups.empty()) {
    out << fmt::format("{}, so the split loads only with Cleave's library\n",
                       count_of(plan.groups.size(), "fused group"));
  }
  out << objective_line(plan.objective);
  if (!plan.sizing.nodes.empty()) {
    out << printable(fmt::format("sizes {}: {} needs data\n",
                                 plan.sizing.method == "upper_bound" ? "are upper bounds" : "are those of the example",
                                 plan.sizing.nodes.front()));
  }
  return out;
}

}  // namespace cleave
