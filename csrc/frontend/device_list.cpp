#include <algorithm>

#include "frontend/machine.h"
#include "graph/devices.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

/// Expands the device `auto`: a copy of `entry` for each accelerator of this machine, and then the host.
std::vector<Device> expand_auto(const Device& entry) {
  if (entry.rank != 0 || !entry.name.empty() || !entry.cores.empty()) {
    fail(
        "the device auto has a name, cores or a rank\n  it stands for all the devices of this machine; list them to "
        "give one such a key");
  }
  std::vector<Device> devices;
  for (const c10::Device found : present_accelerators()) {
    Device& device = devices.emplace_back(entry);
    device.device = found.str();
    const std::optional<Bytes> free = reported_memory(found);
    device.memory = free && entry.memory ? std::min(free, entry.memory) : std::max(free, entry.memory);
    if (!entry.reserve && !entry.memory) {
      device.reserve = usual_reserve(found, free.value_or(0));
      if (found.is_cuda()) {
        device.segments = entry.segments.value_or(true);
      }
    }
    if (device.memory && *device.memory <= device.reserve.value_or(0)) {
      devices.pop_back();
    }
  }
  devices.push_back({.device = "cpu", .memory = free_host_memory()});
  return devices;
}

/// Translates a device name of accelerate's. A bare number means the type of the first listed accelerator, or cuda.
std::string from_accelerate(const std::vector<Device>& devices, const std::string& text) {
  if (lower_case(trimmed(text)) == "disk") {
    return std::string(kDisk);
  }
  if (!parse_integer(trimmed(text))) {
    return text;
  }
  const auto first =
      std::ranges::find_if(devices, [](const Device& each) { return canonical_device(each.device) != "cpu"; });
  const std::string type = first == devices.end() ? "cuda:" : canonical_device(first->device);
  return type.substr(0, type.find(':') + 1) + std::string(trimmed(text));
}

auto find_listed(std::vector<Device>& devices, const std::string& text) {
  const auto named =
      std::ranges::find(devices, lower_case(text), [](const Device& each) { return lower_case(each.name); });
  return named != devices.end() ? named : std::ranges::find(devices, canonical_device(text), [](const Device& each) {
    return canonical_device(each.device);
  });
}

/// Inserts a device after the `given` ones of the config: accelerators in the order of their numbers, then the host.
void add_device(std::vector<Device>& devices, const std::string& text, std::size_t given) {
  const auto order = [](const Device& each) {
    return std::tuple(each.device == "cpu", each.device.size(), each.device);
  };
  const Device added{.device = canonical_device(text)};
  auto place = std::find_if(devices.begin() + static_cast<std::ptrdiff_t>(std::min(given, devices.size())),
                            devices.end(), [&](const Device& each) { return order(each) > order(added); });
  if (place == devices.end() && !devices.empty() && canonical_device(devices.back().device) == "cpu") {
    --place;
  }
  devices.insert(place, added);
}

}  // namespace

Config with_devices_listed(Config config) {
  std::vector<Device> devices;
  for (const Device& entry : config.devices) {
    const std::vector<Device> meant =
        lower_case(trimmed(entry.device)) == "auto" ? expand_auto(entry) : std::vector{entry};
    devices.insert(devices.end(), meant.begin(), meant.end());
  }
  const std::size_t given = devices.size();
  for (const auto& [key, bytes] : std::exchange(config.max_memory, {})) {
    const std::string name = from_accelerate(devices, key);
    if (name == kDisk) {  // The model's file takes no further room.
      continue;
    }
    if (find_listed(devices, name) == devices.end()) {
      add_device(devices, name, given);
    }
    const auto device = find_listed(devices, name);
    device->memory = bytes;
    if (bytes == 0) {  // That is how accelerate's users keep a device out.
      devices.erase(device);
    }
  }
  const bool lists_none = devices.empty();
  for (auto& [path, name] : config.device_map) {
    name = from_accelerate(devices, name);
    const std::string needed = name == kDisk ? "cpu" : name;
    if ((lists_none || lower_case(needed) == "cpu") && find_listed(devices, needed) == devices.end()) {
      add_device(devices, needed, given);
    }
  }
  config.devices = std::move(devices);
  return config;
}

Config with_memory_reported(Config config) {
  for (Device& device : config.devices) {
    const c10::Device actual = to_torch_device(device.device);
    if (!actual.is_cuda() && behaves_as_cuda(actual)) {
      device.like_cuda = device.like_cuda.value_or(true);
      device.segments = device.segments.value_or(true);
    }
    if (!device.memory && device.rank == 0) {
      if (actual.is_cuda()) {  // However little it has free, that is no budget for tensors.
        device.segments = device.segments.value_or(true);
      }
      device.memory = reported_memory(actual);
      device.reserve = device.reserve.value_or(usual_reserve(actual, device.memory.value_or(0)));
    }
  }
  return config;
}

}  // namespace cleave
