#include <fmt/format.h>

#include <algorithm>

#include "plan/edits.h"
#include "support/text.h"
#include "views/overview.h"
#include "views/table.h"
#include "views/views.h"

namespace cleave {
namespace {

constexpr std::size_t kMostMoves = 40;

using Table = std::vector<std::vector<std::string>>;

/// Each node's device, by name.
std::unordered_map<std::string_view, std::string> homes_of(const Plan& plan, const Located& located) {
  std::unordered_map<std::string_view, std::string> homes;
  for (const Leaf& leaf : located.leaves) {
    homes[leaf.name()] = plan.stages[leaf.label].device;
  }
  if (edits_of(plan).modules) {
    for (const Move& move : moves_of(plan, by_device(plan, located.leaves))) {
      for (const std::size_t leaf : move.leaves) {
        if (std::ranges::count(located.nodes[leaf]->unsupported_on, move.device) == 0) {
          homes[located.leaves[leaf].name()] = move.device;
        }
      }
    }
  }
  return homes;
}

void add_figures(const Plan& before, const Plan& after, Report& report) {
  Table rows{{"", "before", "after", "change"}};
  const auto add = [&](const std::string& name, const auto& measure, const auto& format) {
    const auto old = measure(before);
    const auto now = measure(after);
    report.json["figures"].push_back({{"name", name}, {"before", old}, {"after", now}});
    const std::string change =
        old == now ? ""
        : old == 0 ? "new"
                   : fmt::format("{:+.1f}%", 100 * ((static_cast<double>(now) / static_cast<double>(old)) - 1));
    rows.push_back({name, format(old), format(now), change});
  };
  const auto number = [](std::size_t count) { return std::to_string(count); };
  const auto value = [](const Plan& plan) { return plan.objective.value; };
  add(before.objective.name == after.objective.name
          ? std::string(objective_label(before))
          : fmt::format("{}, then {}", objective_label(before), objective_label(after)),
      value, format_seconds);
  add("stages", [](const Plan& plan) { return plan.stages.size(); }, number);
  add("transfers", [](const Plan& plan) { return plan.transfers.size(); }, number);
  const auto sent = [](const Plan& plan) {
    Bytes bytes = 0;
    for (const auto& edge : edges_of(plan)) {
      bytes += std::min(edge.second, INT64_MAX - bytes);
    }
    return bytes;
  };
  add("transferred", sent, format_bytes);
  if (!before.homes.empty() || !after.homes.empty()) {
    add("offloaded weights", [](const Plan& plan) { return plan.homes.size(); }, number);
  }
  std::vector<std::string> names;
  for (const Plan* plan : {&before, &after}) {
    for (const Plan::Device& device : plan->devices) {
      if (std::ranges::count(names, device.name) == 0) {
        names.push_back(device.name);
      }
    }
  }
  for (const std::string& name : names) {
    const auto on_device = [&](const auto& measure) {
      return [&name, measure](const Plan& plan) -> Bytes {
        const auto found = std::ranges::find(plan.devices, name, &Plan::Device::name);
        return found == plan.devices.end() ? 0 : measure(*found);
      };
    };
    const auto limit = on_device([](const Plan::Device& device) { return capacity_of(device).value_or(0); });
    add("peak on " + name, on_device([](const Plan::Device& device) { return device.peak_bytes; }), format_bytes);
    if (limit(before) != limit(after)) {
      add("limit of " + name, limit, [](Bytes bytes) { return bytes == 0 ? "none" : format_bytes(bytes); });
    }
  }
  report.text += format_table("lrrr", rows);
}

void add_moves(const Plan& before, const Plan& after, Report& report) {
  Located located = locate(before);
  const auto old = homes_of(before, located);
  auto now = homes_of(after, locate(after));
  std::vector<std::pair<std::string, std::string>> routes(1);  // The first is for what stays.
  std::size_t unmatched = 0;
  for (Leaf& leaf : located.leaves) {
    unmatched += now.contains(leaf.name()) ? 0 : 1;
    const std::pair route(old.at(leaf.name()), now[leaf.name()]);
    const bool stays = route.second.empty() || lower_case(route.first) == lower_case(route.second);
    leaf.label = stays ? 0 : std::ranges::find(routes, route) - routes.begin();
    if (leaf.label == routes.size()) {
      routes.push_back(route);
    }
  }
  Table rows{{"moved", "from", "to"}};
  for (const auto& [name, route] : cover(located.leaves)) {
    if (route > 0) {
      report.json["moves"].push_back({{"name", name}, {"from", routes[route].first}, {"to", routes[route].second}});
      rows.push_back({std::string(name), routes[route].first, routes[route].second});
    }
  }
  const std::size_t count = rows.size() - 1;
  rows.resize(std::min(count, kMostMoves) + 1);
  report.text += "\n" + (count == 0 ? "no node has moved\n" : format_table("lll", rows));
  report.text += count > kMostMoves ? fmt::format("and {} more, which --json lists\n", count - kMostMoves) : "";
  report.text +=
      unmatched > 0 ? fmt::format("the second plan lacks {} of the first\n", count_of(unmatched, "node")) : "";
}

}  // namespace

Report diff(const Plan& before, const Plan& after) {
  const bool same_model = before.fingerprint == after.fingerprint;
  const bool stale = edits_of(before).any() || edits_of(after).any();
  Report report{{{"same_model", same_model}, {"stale", stale}, {"figures", Json::array()}, {"moves", Json::array()}},
                same_model ? "" : "the plans are for different models\n\n"};
  add_figures(before, after, report);
  add_moves(before, after, report);
  report.text += stale ? "\n" + wrapped(findings(edits_of(after).any() ? after : before).back()) : "";
  return report;
}

}  // namespace cleave
