#include "plan/modules.h"

#include <algorithm>
#include <unordered_set>

namespace cleave {
namespace {

constexpr std::size_t kMixed = SIZE_MAX;

}  // namespace

std::string_view module_of(std::string_view node, const std::vector<std::string>& methods) {
  const std::size_t slash = node.rfind('/');
  const std::string_view path = node.substr(0, slash == std::string_view::npos ? 0 : slash);
  const std::size_t colon = path.find(':');
  const std::string_view method = path.substr(0, colon);
  const bool has_prefix =
      colon != std::string_view::npos && method != "forward" && std::ranges::count(methods, method) > 0;
  return has_prefix ? path.substr(colon + 1) : path;
}

std::string_view operator_of(std::string_view node) {
  node.remove_prefix(node.rfind('/') + 1);
  node.remove_prefix(node.substr(0, node.find("::")).rfind(':') + 1);
  return node.substr(0, node.find_first_of("#@+"));
}

std::string_view uncut_name(std::string_view node) {
  return node.substr(0, node.find('@', node.rfind("::")));
}

bool is_added_by_a_cut(std::string_view node) {
  return node.find('+', node.rfind("::")) != std::string_view::npos;
}

const std::pair<const std::string, std::string>* entry_for(const std::map<std::string, std::string>& map,
                                                           std::string path) {
  while (!map.contains(path) && !path.empty()) {
    const std::size_t dot = path.rfind('.');
    path.resize(dot == std::string::npos ? 0 : dot);
  }
  const auto found = map.find(path);
  return found == map.end() ? nullptr : &*found;
}

Leaf::Leaf(std::string_view module, std::string_view name, std::size_t label) : label(label) {
  for (std::size_t end = 0; end != std::string_view::npos && !module.empty();) {
    end = module.find('.', end + 1);
    holders.push_back(module.substr(0, end));
  }
  if (uncut_name(name) != name) {
    holders.push_back(uncut_name(name));
  }
  holders.push_back(name);
}

Cover cover(const std::vector<Leaf>& leaves) {
  std::unordered_map<std::string_view, std::size_t> labels;
  for (const Leaf& leaf : leaves) {
    for (const std::string_view holder : leaf.holders) {
      std::size_t& label = labels.try_emplace(holder, leaf.label).first->second;
      if (label != leaf.label) {
        label = kMixed;
      }
    }
  }
  Cover result;
  std::unordered_set<std::string_view> listed;
  for (const Leaf& leaf : leaves) {
    const auto whole =
        std::ranges::find_if(leaf.holders, [&](std::string_view each) { return labels[each] != kMixed; });
    if (whole != leaf.holders.end() && listed.insert(*whole).second) {
      result.emplace_back(*whole, leaf.label);
    }
  }
  return result;
}

Located locate(const Plan& plan) {
  std::unordered_map<std::string_view, std::size_t> stage_of;
  for (std::size_t stage = 0; stage < plan.stages.size(); ++stage) {
    for (const std::string& node : plan.stages[stage].nodes) {
      stage_of[node] = stage;
    }
  }
  for (const Plan::Region& region : plan.regions) {  // Each comes before those inside it.
    if (const auto found = stage_of.find(region.node); found != stage_of.end()) {
      for (const std::size_t stage = found->second; const std::vector<std::string>& block : region.blocks) {
        for (const std::string& node : block) {
          stage_of[node] = stage;
        }
      }
    }
  }
  Located located;
  for (const Plan::Node& node : plan.nodes) {
    if (const auto found = stage_of.find(node.name); found != stage_of.end()) {
      located.nodes.push_back(&node);
      located.leaves.emplace_back(module_of(node.name, plan.methods), node.name, found->second);
    }
  }
  return located;
}

std::size_t device_of(const Plan& plan, std::size_t stage) {
  return std::ranges::find(plan.devices, plan.stages[stage].device, &Plan::Device::name) - plan.devices.begin();
}

std::optional<Bytes> capacity_of(const Plan::Device& device) {
  return device.memory ? std::optional(std::max<Bytes>(*device.memory - device.reserve, 1)) : std::nullopt;
}

std::vector<Leaf> by_device(const Plan& plan, std::vector<Leaf> leaves) {
  for (Leaf& leaf : leaves) {
    leaf.label = device_of(plan, leaf.label);
  }
  return leaves;
}

}  // namespace cleave
