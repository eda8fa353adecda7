#include <fmt/ranges.h>

#include <algorithm>

#include "plan/profile_json.h"
#include "planner/resolve.h"
#include "planner/selector.h"
#include "support/fail.h"

namespace cleave {
namespace {

/// The enumerator whose number is the index of `value` in `names`. Throws if `value` is not there.
template <class Enum>
Enum choose(std::string_view key, const std::string& value, const std::vector<std::string_view>& names) {
  const auto found = std::ranges::find(names, value);
  if (found == names.end()) {
    fail("there is no {} '{}'\n  choose one of: {}", key, value, fmt::join(names, ", "));
  }
  return static_cast<Enum>(found - names.begin());
}

std::string_view type_of(std::string_view device) {
  return device.substr(0, device.find(':'));
}

/// The profile's entry for the device itself, or else its first for one of that type.
const Profile::Device* measured_like(const Profile& profile, const Device& device) {
  auto found = std::ranges::find(profile.devices, device.device, &Profile::Device::device);
  if (found == profile.devices.end()) {
    found = std::ranges::find(profile.devices, type_of(device.device), [](const auto& e) { return type_of(e.device); });
  }
  return found == profile.devices.end() ? nullptr : &*found;
}

/// The profile's link for this pair of devices, or else its first between devices of the same types. May be null.
const Link* measured_like(const Profile& profile, const Device& from, const Device& to) {
  const Link* best = nullptr;
  for (const Link& link : profile.links) {
    const bool is_alike = type_of(link.from) == type_of(from.device) && type_of(link.to) == type_of(to.device);
    if (is_alike && (best == nullptr || (link.from == from.device && link.to == to.device))) {
      best = &link;
    }
  }
  return from.device == to.device || from.rank != to.rank ? nullptr : best;
}

void add_profile(const Profile& profile, const TaskGraph& graph, const Devices& devices, Costs& costs) {
  bool is_of_use = false;
  for (const DeviceId id : devices.ids()) {
    if (const Profile::Device* measured = measured_like(profile, devices[id])) {
      is_of_use = is_of_use || devices.is_offered(id);
      for (const Task& task : graph.tasks) {
        const auto found = measured->times.find(task.name);
        if (found != measured->times.end() && !(found->second >= 0 && found->second < kLongestTime)) {
          fail("the profile gives {} for {}\n  give seconds, zero or more", found->second, task.name);
        }
        costs.times[id].add(found == measured->times.end() ? -1 : found->second);
      }
    }
    for (const DeviceId to : devices.ids()) {
      if (const Link* link = measured_like(profile, devices[id], devices[to])) {
        costs.measured_links.push_back({devices[id].name, devices[to].name, link->bandwidth, link->latency});
      }
    }
  }
  if (!is_of_use) {
    fail("the profile has no times for any of {}\n  profile on a device of the same type",
         fmt::join(devices.offered_names(), ", "));
  }
}

/// Applies `Device::times`. A module's time, less its parts' own entries, is shared in proportion to earlier estimates.
void add_table(const TaskGraph& graph, const Devices& devices, DeviceId id, Costs& costs) {
  const auto entries = select_widest_first(graph, devices[id].times, "times of " + devices[id].name, Idle::kIgnored);
  if (entries.empty()) {
    return;
  }
  const IdVector<TaskId, Seconds> before = task_times(graph, devices, costs, id);
  IdVector<TaskId, Seconds> times = before;
  IdVector<TaskId, bool> given(times.size(), false);
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    Seconds left = entry->first->second;
    Seconds shares = 0;
    const auto share_of = [&](TaskId task) { return before[task] + 1e-30; };
    for (const TaskId task : entry->second) {
      if (given[task]) {
        left -= times[task];
      } else {
        shares += share_of(task);
      }
    }
    for (const TaskId task : entry->second) {
      if (!given[task]) {
        times[task] = std::max(left, 0.0) * (share_of(task) / shares);
      }
      given[task] = true;
    }
  }
  costs.times[id] = std::move(times);
}

Costs costs_of(const PlanOptions& config, const Model& model, const Devices& devices) {
  const TaskGraph& graph = model.graph;
  Costs costs{IdVector<DeviceId, IdVector<TaskId, Seconds>>(devices.size()), config.links};
  if (const std::optional<Profile>& profile = config.profile) {
    if (const std::string& own = model.source.fingerprint; own != profile->fingerprint) {
      fail(
          "the profile is of another model: its fingerprint is {}, and this model's is {}\n  profile this model, "
          "with the same methods",
          profile->fingerprint, own);
    }
    if (const std::string& own = model.source.inputs; own != without_lists_of_numbers(profile->inputs)) {
      fail("the profile was made on {}, and the example is {}\n  profile and plan on the same shapes", profile->inputs,
           own);
    }
    add_profile(*profile, graph, devices, costs);
    costs.are_profiled = true;
  }
  for (const DeviceId id : devices.offered()) {
    add_table(graph, devices, id, costs);
  }
  return costs;
}

}  // namespace

Objective objective_of(const PlanOptions& config) {
  return choose<Objective>("objective", config.objective, {"latency", "throughput"});
}

MemoryModel memory_model_of(const PlanOptions& config) {
  return choose<MemoryModel>("memory_model", config.memory_model, {"peak", "additive"});
}

TimeModel time_model_of(const PlanOptions& config) {
  return choose<TimeModel>("time_model", config.time_model, {"stages", "dataflow"});
}

Overflow overflow_of(const PlanOptions& config) {
  return choose<Overflow>("overflow", config.overflow, {"auto", "stream", "compute"});
}

ShardMode shard_mode_of(const PlanOptions& config) {
  return choose<ShardMode>("shard", config.shard, {"auto", "any", "off"});
}

StrategyOptions strategy_options(const PlanOptions& config, const Model& model, const Devices& devices) {
  const TaskGraph& graph = model.graph;
  StrategyOptions options{
      config, {objective_of(config), time_model_of(config), costs_of(config, model, devices), config.one_stage_each}};
  options.overflow = overflow_of(config);
  for (const auto& [entry, tasks] :
       select_widest_first(graph, config.node_to_partition, "node_to_partition", Idle::kIgnored)) {
    for (const TaskId task : tasks) {
      options.node_to_partition[task] = entry->second;
    }
  }
  return options;
}

}  // namespace cleave
