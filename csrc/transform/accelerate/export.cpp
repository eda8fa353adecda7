#include <algorithm>
#include <map>
#include <ranges>

#include "ir/values.h"
#include "plan/modules.h"
#include "support/fail.h"
#include "support/json.h"
#include "support/text.h"
#include "transform/accelerate/accelerate.h"
#include "transform/split/rewrite.h"

namespace cleave {
namespace {

constexpr std::size_t kUnused = SIZE_MAX;

Json name_for(const Plan::Device& device) {
  return device.device == "cpu" ? Json("cpu")
                                : Json(parse_integer(device.device.substr(device.device.find(':') + 1)).value_or(0));
}

std::string_view module_around(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string::npos ? 0 : dot);
}

/// Each tensor's path, with its device's index in the plan, or the number of devices for the model's file. An unused
/// tensor goes with the tensor before it. accelerate offloads whole modules, so the rest of one follows any such
/// tensor.
std::vector<std::pair<std::string, std::size_t>> homes_of_tensors(const jit::Module& module, const Plan& plan,
                                                                  const Analysis& analysis) {
  const Placement placement = layout_of(plan, analysis, /*needs_devices=*/false).placement;
  std::map<std::string, std::size_t, std::less<>> offloaded;  // By module.
  std::map<std::string, std::size_t> bytes_of;
  std::vector<std::pair<std::string, std::size_t>> homes;
  std::size_t first = kUnused;
  for (const jit::NameValue& attribute : module.named_attributes()) {
    if (attribute.value.isTensor() && attribute.value.toTensor().defined() && is_plain(attribute.value.toTensor())) {
      const auto weight = analysis.weight_of.find(attribute.value.toTensor().storage().unsafeGetStorageImpl());
      const DeviceId home = weight == analysis.weight_of.end() ? kNone<DeviceId> : placement.home[weight->second];
      const std::size_t previous = homes.empty() ? kUnused : homes.back().second;
      homes.emplace_back(attribute.name, index(home) < plan.devices.size() ? index(home) : previous);
      bytes_of[std::string(module_around(attribute.name))] += attribute.value.toTensor().nbytes();
      if (home != kNone<DeviceId> && placement.offloaded.contains(weight->second)) {
        std::size_t& farthest = offloaded[std::string(module_around(attribute.name))];
        farthest = std::max(farthest, placement.in_file.contains(weight->second) ? plan.devices.size() : index(home));
      }
      if (first == kUnused) {
        first = homes.back().second;
      }
    }
  }
  if (first == kUnused) {
    fail(
        "the plan places no parameter or buffer by its name, as in a frozen model\n  plan the model as it was before "
        "freezing");
  }
  for (auto& home : homes) {
    if (const auto found = offloaded.find(module_around(home.first)); found != offloaded.end()) {
      home.second = found->second;
    } else if (home.second == kUnused) {
      home.second = first;
    }
  }
  const auto is_accelerator = [&](std::size_t at) {
    return at < plan.devices.size() && plan.devices[at].device != "cpu";
  };
  const auto streaming = std::ranges::find_if(plan.devices, std::identity(), &Plan::Device::streamed_bytes);
  if (const std::size_t main = streaming - plan.devices.begin();
      is_accelerator(main) && std::ranges::none_of(std::views::values(homes), is_accelerator)) {
    // accelerate computes on the host unless the map names an accelerator, so the smallest module stays on it.
    const std::string smallest =
        std::ranges::min_element(bytes_of, {}, [](const auto& each) { return each.second; })->first;
    for (auto& [path, device] : homes) {
      device = module_around(path) == smallest ? main : device;
    }
  }
  return homes;
}

}  // namespace

std::string export_to_accelerate(const jit::Module& module, const Plan& plan, const Analysis& planned,
                                 const Analysis& original) {
  std::map<std::string, std::string> meanings;
  std::map<std::string, Bytes> limits;
  for (const Plan::Device& device : plan.devices) {
    const std::string key = replaced(name_for(device).dump(), "\"", "");
    if (meanings.try_emplace(key, device.device).first->second != device.device || device.rank != 0) {
      fail("a device_map has one process and one type of accelerator, which leaves no name for {}\n  plan without it",
           device.name);
    }
    if (const std::optional<Bytes> capacity = capacity_of(device)) {
      limits[key] += *capacity;
    }
  }
  const std::vector<std::pair<std::string, std::size_t>> homes = homes_of_tensors(module, plan, planned);
  std::vector<Leaf> leaves;
  leaves.reserve(homes.size());
  for (const auto& [path, device] : homes) {
    leaves.emplace_back(module_around(path), path, device);
  }
  const bool is_whole = std::ranges::count(leaves, leaves.front().label, &Leaf::label) == std::ssize(leaves);
  std::vector<std::pair<std::string, Json>> entries;
  std::vector<std::pair<std::string, std::string>> texts;
  for (const auto& [path, device] : is_whole ? Cover{{"", leaves.front().label}} : cover(leaves)) {
    const bool in_file = device == plan.devices.size();
    entries.emplace_back(path, in_file ? Json(kDisk) : name_for(plan.devices[device]));
    texts.emplace_back(path, in_file ? "cpu" : plan.devices[device].device);
  }
  check_accelerate_can_run(original, texts);
  return format_json({{"device_map", object_of(std::move(entries))}, {"max_memory", limits}});
}

}  // namespace cleave
