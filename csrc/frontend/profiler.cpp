#include "frontend/profiler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/binding.h"
#include "frontend/machine.h"
#include "graph/devices.h"
#include "support/fail.h"

namespace cleave {
namespace {

/// The config's devices and the caller's, each once. Throws if this machine lacks one.
std::vector<c10::Device> present_devices(const Config& config, c10::Device caller) {
  const Devices devices(with_devices_listed(config).devices, canonical_device(caller.str()));
  std::vector<c10::Device> result;
  for (const DeviceId id : devices.ids()) {
    const c10::Device device = to_torch_device(devices[id].device);
    if (!is_present(device)) {
      fail(
          "{} cannot be profiled, because this machine lacks it\n  profile where it is, or give it flops and bandwidth",
          devices[id].device);
    }
    if (std::ranges::count(result, device) == 0) {
      result.push_back(device);
    }
  }
  return result;
}

/// Devices of one type whose totals are this close get the same times, their mean. A plan would otherwise hop between
/// them after the noise of the measurement.
void pool_like_devices(const std::vector<c10::Device>& devices, std::vector<IdVector<TaskId, Seconds>>& times) {
  constexpr double kMostDifference = 0.15;
  const auto total = [&](std::size_t at) {
    return std::accumulate(times[at].begin(), times[at].end(), 0.0,
                           [](Seconds sum, Seconds time) { return sum + std::max(time, 0.0); });
  };
  std::vector<std::vector<std::size_t>> kinds;
  for (std::size_t at = 0; at < devices.size(); ++at) {
    const auto found = std::ranges::find_if(kinds, [&](const std::vector<std::size_t>& kind) {
      return devices[kind.front()].type() == devices[at].type() &&
             std::abs(total(kind.front()) - total(at)) <= kMostDifference * total(at);
    });
    if (found == kinds.end()) {
      kinds.push_back({at});
    } else {
      found->push_back(at);
    }
  }
  for (const std::vector<std::size_t>& kind : kinds) {
    for (const TaskId task : times.front().ids()) {
      Seconds sum = 0;
      double count = 0;
      for (const std::size_t at : kind) {
        sum += std::max(times[at][task], 0.0);
        count += times[at][task] >= 0 ? 1 : 0;
      }
      for (const std::size_t at : kind) {
        times[at][task] = count > 0 ? sum / count : -1;
      }
    }
  }
}

}  // namespace

Profile measure_profile(const Analysis& analysis, const std::vector<Inputs>& examples, const Config& config) {
  const std::vector<c10::Device> devices = present_devices(config, caller_device(examples));

  Profile profile{fingerprint(analysis), describe_examples(examples), {}, {}};
  std::vector<IdVector<TaskId, Seconds>> times = time_operators(analysis, examples, devices);
  pool_like_devices(devices, times);
  for (std::size_t at = 0; at < devices.size(); ++at) {
    Profile::Device& measured = profile.devices.emplace_back(Profile::Device{canonical_device(devices[at].str()), {}});
    for (const TaskId task : times[at].ids()) {
      if (times[at][task] >= 0) {
        measured.times[analysis.graph.tasks[task].name] = times[at][task];
      }
    }
    for (const c10::Device to : devices) {
      if (to != devices[at]) {
        const Link link = time_link(devices[at], to);
        profile.links.push_back({measured.device, canonical_device(to.str()), link.bandwidth, link.latency});
      }
    }
  }
  return profile;
}

}  // namespace cleave
