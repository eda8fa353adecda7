#include "graph/devices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::int64_t kMostCores = 1024;  // What an affinity mask holds.

bool takes_cuda_reserve(const Device& device) {
  return !device.reserve && device.device.starts_with("cuda");
}

void check_memory(const Device& device) {
  const Bytes reserve = device.reserve.value_or(0);
  if (device.memory.value_or(1) <= 0 || reserve < 0) {
    fail("{} needs a memory above zero, and a reserve that is not negative", device.name);
  }
  if (device.memory && reserve >= *device.memory) {
    fail("{} reserves {} of its {}, which leaves nothing\n  lower its reserve", device.name, format_bytes(reserve),
         format_bytes(*device.memory));
  }
}

void check_costs(const Device& device) {
  for (const auto& [key, rate] : {std::pair("flops", device.flops), std::pair("bandwidth", device.bandwidth)}) {
    if (rate && !(*rate >= 1)) {
      fail("the {} of {} is {}\n  give a rate for one second, such as 1e12", key, device.name, *rate);
    }
  }
  for (const auto& [name, time] : device.times) {
    if (!(time >= 0 && time < kLongestTime)) {
      fail("the times of {} give {} for '{}'\n  give seconds, zero or more", device.name, time, name);
    }
  }
}

void check_whereabouts(const Device& device) {
  if (device.rank < 0 || std::cmp_greater_equal(device.rank, kMostDevices)) {
    fail("{} has the rank {}\n  number the ranks from 0 to {}", device.name, device.rank, kMostDevices - 1);
  }
  if (!device.cores.empty() && device.device != "cpu") {
    fail("{} has cores, which only a cpu can have\n  remove them", device.name);
  }
  if (!device.cores.empty() && (device.cores.front() < 0 || device.cores.back() >= kMostCores)) {
    fail("{} has a core that is not between 0 and {}\n  number them as lscpu does", device.name, kMostCores - 1);
  }
}

/// "cpu", "cpu[4-7]" or "cuda:0@1".
std::string default_name(const Device& device) {
  const std::vector<std::int64_t>& cores = device.cores;
  const bool is_range = cores.size() > 2 && cores.back() - cores.front() + 1 == std::ssize(cores);
  const std::string set =
      is_range ? fmt::format("[{}-{}]", cores.front(), cores.back()) : fmt::format("[{}]", fmt::join(cores, ","));
  return device.device + (cores.empty() ? "" : set) + (device.rank == 0 ? "" : fmt::format("@{}", device.rank));
}

}  // namespace

Device device(std::string device) {
  return {.device = std::move(device)};
}

Device device(std::string device, std::string_view memory) {
  return {.device = std::move(device), .memory = parse_bytes(memory)};
}

Device device(std::string device, std::int64_t memory) {
  return {.device = std::move(device), .memory = memory};
}

std::string canonical_device(std::string_view text) {
  const std::string clean = lower_case(trimmed(text));
  const std::size_t colon = std::min(clean.find(':'), clean.size());
  const std::string type = clean.substr(0, colon);
  const std::int64_t number = colon < clean.size() ? parse_integer(clean.substr(colon + 1)).value_or(-1) : 0;
  if (type.empty() || type.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != std::string::npos || number < 0 ||
      number >= 128) {
    fail("'{}' is not a device\n  write it as PyTorch does: cpu, cuda:0 or sim:0", text);
  }
  return type == "cpu" ? type : fmt::format("{}:{}", type, number);
}

Devices::Devices(std::vector<Device> offered, const std::string& caller, MemoryModel model, std::int64_t in_flight)
    : memory_model_(model), in_flight_(in_flight) {
  if (in_flight < 1 || in_flight > kMostInFlight) {
    fail("in_flight is {}\n  give a number of requests from 1 to {}", in_flight, kMostInFlight);
  }
  if (offered.empty()) {
    fail("no devices were given\n  list at least one, such as --device cuda:0=8GiB --device cpu");
  }
  if (offered.size() >= kMostDevices) {
    fail("{} devices were given, and a plan takes at most {}\n  list only those that the model needs", offered.size(),
         kMostDevices - 1);
  }
  std::set<std::string> names;
  std::set<std::pair<std::string, std::int64_t>> seen;
  for (Device& device : offered) {
    device.device = canonical_device(device.device);
    std::ranges::sort(device.cores);
    device.cores.erase(std::ranges::unique(device.cores).begin(), device.cores.end());
    if (device.name.empty()) {
      device.name = default_name(device);
    }
    // The host may stand for several devices; two shares of one accelerator would each count on all of it.
    if (!seen.emplace(device.device, device.rank).second && device.device != "cpu") {
      fail("{} is listed twice\n  list it once, with all the memory that it may use", device.device);
    }
    if (!names.insert(device.name).second) {
      fail("two devices are named {}\n  give each a name of its own", device.name);
    }
    check_memory(device);
    check_costs(device);
    check_whereabouts(device);
    const bool is_caller = device.device == caller && device.rank == 0;
    const DeviceId id = devices_.add(std::move(device));
    if (is_caller) {
      caller_ = id;
    }
  }
  offered_end_ = devices_.next_id();
  if (caller_ == kNone<DeviceId>) {
    std::string name = caller;
    while (names.contains(name)) {
      name += '\'';
    }
    caller_ = devices_.add({.device = caller, .name = name});
  }
  for (const DeviceId id : ids()) {
    like_cuda_[index(id)] = devices_[id].like_cuda.value_or(devices_[id].device.starts_with("cuda"));
  }
}

DeviceId Devices::find(std::string_view name) const {
  auto found = std::ranges::find(devices_, name, &Device::name);
  const std::string clean = lower_case(trimmed(name));
  if (found == devices_.end()) {
    found = std::ranges::find(devices_, clean, [](const Device& each) { return lower_case(each.name); });
  }
  if (found == devices_.end()) {
    found = std::ranges::find_if(devices_, [&](const Device& each) {
      return each.device == clean || each.device == clean + ":0" || each.device + ":0" == clean;
    });
  }
  return found == devices_.end() ? kNone<DeviceId> : static_cast<DeviceId>(found - devices_.begin());
}

std::vector<std::string> Devices::offered_names() const {
  std::vector<std::string> names;
  for (const DeviceId id : offered()) {
    names.push_back(devices_[id].name);
  }
  return names;
}

DeviceId Devices::host() const {
  const auto last = static_cast<DeviceId>(index(offered_end_) - 1);
  const Device& device = devices_[last];
  return device.device == "cpu" && device.cores.empty() && device.rank == 0 ? last : kNone<DeviceId>;
}

DeviceId Devices::overflow() const {
  const DeviceId id = host();
  return id != kNone<DeviceId> && id != DeviceId{} && !devices_[id].memory ? id : kNone<DeviceId>;
}

Bytes Devices::reserve(DeviceId id) const {
  const Device& device = devices_[id];
  return takes_cuda_reserve(device) ? cuda::default_reserve(device.memory.value_or(0)) : device.reserve.value_or(0);
}

Bytes Devices::memory_for(DeviceId id, Bytes capacity) const {
  return takes_cuda_reserve(devices_[id]) ? cuda::memory_for(capacity) : capacity + reserve(id);
}

Bytes Devices::capacity(DeviceId id) const {
  const Device& device = devices_[id];
  return device.memory ? *device.memory - reserve(id) : kUnlimited;
}

IdVector<DeviceId, Bytes> Devices::capacities() const {
  IdVector<DeviceId, Bytes> all;
  for (const DeviceId id : ids()) {
    all.add(capacity(id));
  }
  return all;
}

Devices Devices::with_capacities(const IdVector<DeviceId, Bytes>& capacities) const {
  Devices result = *this;
  for (const DeviceId id : ids()) {
    if (Device& device = result.devices_[id]; device.memory) {
      device.reserve = *device.memory - std::max<Bytes>(capacities[id], 1);
    }
  }
  return result;
}

Devices Devices::without_segments() const {
  Devices result = *this;
  for (Device& device : result.devices_) {
    device.segments = false;
  }
  return result;
}

Devices Devices::enlarged(Bytes extra) const {
  Devices result = *this;
  for (Device& device : result.devices_) {
    if (device.memory) {
      *device.memory += extra;
    }
  }
  return result;
}

}  // namespace cleave
