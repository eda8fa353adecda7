#include "planner/advice.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "plan/modules.h"
#include "planner/resolve.h"
#include "support/fail.h"
#include "support/progress.h"

namespace cleave {
namespace {

constexpr std::size_t kMostDevicesTried = 3;
constexpr std::size_t kMostOperators = 5;
constexpr double kWorthTelling = 0.99;
constexpr Bytes kPlenty = Bytes{1} << 56;

/// The indices of the fullest devices that have a memory limit, fullest first.
std::vector<std::size_t> fullest_devices(const Plan& plan) {
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at < plan.devices.size(); ++at) {
    if (plan.devices[at].memory) {
      places.push_back(at);
    }
  }
  std::ranges::stable_sort(places, std::greater{}, [&](std::size_t at) {
    return static_cast<double>(plan.devices[at].peak_bytes) /
           static_cast<double>(capacity_of(plan.devices[at]).value_or(1));
  });
  places.resize(std::min(places.size(), kMostDevicesTried));
  return places;
}

std::vector<std::string> frequent_fallbacks(const Plan& plan) {
  std::unordered_map<std::string_view, const FusedGroup*> groups;
  for (const FusedGroup& group : plan.groups) {
    groups[group.name] = &group;
  }
  std::map<std::string, std::size_t> counts;
  for (const Plan::Node& node : plan.nodes) {
    if (!node.unsupported_on.empty()) {
      for (const std::string& name : groups.contains(node.name) ? groups[node.name]->nodes : std::vector{node.name}) {
        ++counts[std::string(operator_of(name))];
      }
    }
  }
  std::vector<std::string> ops;
  std::ranges::transform(counts, std::back_inserter(ops), [](const auto& entry) { return entry.first; });
  std::ranges::stable_sort(ops, std::greater{}, [&](const std::string& op) { return counts[op]; });
  ops.resize(std::min(ops.size(), kMostOperators));
  return ops;
}

PlanOptions with_support_for(const std::string& op, PlanOptions config) {
  for (Device& device : config.devices) {
    device.supports = [old = device, op](const NodeInfo& node) {
      return node.op == op || objection_to_all_forms(old, node).empty();
    };
    device.supported_ops = device.dtypes = std::nullopt;
    device.max_dims = device.max_tensor_bytes = std::nullopt;
    device.unsupported_ops.clear();
  }
  return config;
}

}  // namespace

std::vector<Plan::Advice> advise(const Plan& plan, const PlanOptions& config,
                                 const std::function<Plan(const PlanOptions&)>& replan) {
  const std::vector<std::size_t> devices = fullest_devices(plan);
  const std::vector<std::string> ops = frequent_fallbacks(plan);
  Progress progress("advising", (2 * std::ssize(devices)) + std::ssize(ops));
  const auto quicker_than = [&](Seconds value, const PlanOptions& other) -> std::optional<Plan> {
    progress.advance();
    try {
      Plan result = replan(other);
      return result.objective.value < kWorthTelling * value ? std::optional(std::move(result)) : std::nullopt;
    } catch (const NoPlacement&) {
      return std::nullopt;
    }
  };
  std::vector<Plan::Advice> advice;
  const Devices given(config.devices, plan.caller);
  for (const std::size_t at : devices) {
    const Bytes capacity = capacity_of(plan.devices[at]).value_or(0);
    const auto id = static_cast<DeviceId>(at);
    Seconds best = plan.objective.value;
    for (const Bytes extra : {capacity / 10, kPlenty}) {
      PlanOptions other = config;
      other.devices[at].memory = given.memory_for(id, capacity + extra);
      other.devices[at].segments = given.has_segments(id);
      if (const std::optional<Plan> better = quicker_than(best, other);
          better && better->devices[at].peak_bytes > capacity) {
        best = better->objective.value;
        const Bytes more = given.memory_for(id, better->devices[at].peak_bytes) - given[id].memory.value_or(0);
        advice.push_back({.device = plan.devices[at].name, .more_bytes = more, .value = best});
      }
    }
  }
  for (const std::string& op : ops) {
    if (const std::optional<Plan> better = quicker_than(plan.objective.value, with_support_for(op, config))) {
      advice.push_back({.op = op, .value = better->objective.value});
    }
  }
  std::ranges::stable_sort(advice, {}, [](const Plan::Advice& each) { return std::pair(each.value, each.more_bytes); });
  if (advice.empty()) {
    advice.push_back({.value = plan.objective.value});
  }
  return advice;
}

}  // namespace cleave
