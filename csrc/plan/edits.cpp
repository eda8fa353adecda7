#include "plan/edits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "plan/cuts_json.h"
#include "support/fail.h"
#include "support/hash.h"
#include "support/text.h"

namespace cleave {
namespace {

std::array<std::string, 3> checksums_of(const Plan& plan) {
  Hash stages;
  for (const Plan::Stage& stage : plan.stages) {
    stages.add(fmt::format("{} {} {}", stage.name, lower_case(stage.device), stage.logical_device_ids));
    for (const std::string& node : stage.nodes) {
      stages.add(node);
    }
  }
  Hash modules;
  for (const auto& [name, device] : std::map(plan.modules.begin(), plan.modules.end())) {
    modules.add(name);
    modules.add(lower_case(device));
  }
  Hash rest;
  rest.add(fmt::format("{} {} {} {} {}", plan.objective.name, plan.memory_model, plan.time_model, plan.caller,
                       plan.in_flight));
  for (const Plan::Device& each : plan.devices) {
    rest.add(fmt::format("{} {} {} {} {} {} {:.9e} {:.9e} {}", lower_case(each.name), each.device,
                         each.memory.value_or(-1), each.reserve, each.cores, each.rank, each.flops.value_or(0),
                         each.bandwidth.value_or(0), each.asynchronous ? static_cast<int>(*each.asynchronous) : -1));
  }
  for (const Plan::Device& each : plan.devices) {  // Keys that a plan lacks leave its checksum as it was.
    if (each.like_cuda || each.segments) {
      const auto text = [](std::optional<bool> flag) { return flag ? static_cast<int>(*flag) : -1; };
      rest.add(fmt::format("{} {} {}", each.device, text(each.like_cuda), text(each.segments)));
    }
  }
  for (const auto& [name, bound] : plan.bounds) {
    rest.add(fmt::format("{} {}", name, bound));
  }
  for (const Link& link : plan.links) {
    rest.add(lower_case(fmt::format("{} {} {:.9e} {:.9e}", link.from, link.to, link.bandwidth, link.latency)));
  }
  for (const Plan::Example& each : plan.examples) {  // Editors turn 2.0 into 2, and 2 into 2.0.
    rest.add(each.method + replaced(replaced(each.arguments, ".0,", ","), ".0]", "]"));
  }
  for (const auto& [argument, field] : plan.cache) {
    rest.add(fmt::format("{} {} {}", argument, field, plan.donate));
  }
  for (const auto& [method, frequency] : plan.frequency) {
    rest.add(fmt::format("{} {:.9e}", method, frequency));
  }
  for (const auto& [weight, home] : plan.homes) {
    rest.add(fmt::format("{} {} {}", weight, lower_case(home), plan.refetch));
  }
  for (const Plan::Fetch& fetch : plan.fetches) {
    rest.add(fmt::format("{} {}", fetch.node, fetch.starts_before));
  }
  if (!plan.cuts.empty()) {
    rest.add(write_cuts(plan.cuts).dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  return {stages.text(), modules.text(), rest.text()};
}

}  // namespace

void seal(Plan& plan) {
  plan.modules.clear();
  for (const auto& [name, device] : cover(by_device(plan, locate(plan).leaves))) {
    plan.modules.emplace_back(name, plan.devices.at(device).name);
  }
  plan.checksum = fmt::to_string(fmt::join(checksums_of(plan), "-"));
}

Edits edits_of(const Plan& plan) {
  const auto [stages, modules, rest] = checksums_of(plan);
  return {!plan.checksum.starts_with(stages), plan.checksum.find("-" + modules + "-") == std::string::npos,
          !plan.checksum.ends_with(rest)};
}

std::vector<Move> moves_of(const Plan& plan, const std::vector<Leaf>& leaves) {
  std::set<std::pair<std::string_view, std::string_view>> derived;
  for (const auto& [name, device] : cover(leaves)) {
    derived.emplace(name, device < plan.devices.size() ? std::string_view(plan.devices[device].name) : "");
  }
  std::map<std::string_view, std::vector<std::size_t>> held;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    held[""].push_back(i);
    for (const std::string_view holder : leaves[i].holders) {
      held[holder].push_back(i);
    }
  }
  std::vector<Move> moves;
  for (const auto& [name, device] : plan.modules) {
    if (!held.contains(name)) {
      std::vector<std::string> known;
      for (const auto& each : held) {
        if (!each.first.empty()) {
          known.emplace_back(each.first);
        }
      }
      fail("modules has '{}', which is no module or node with operators\n  the nearest are: {}", name,
           fmt::join(nearest(name, known), ", "));
    }
    if (!derived.contains({name, device})) {
      moves.push_back({name, device, held.at(name)});
    }
  }
  // A module and its only child cover the same leaves; the name then sorts the parent first.
  std::ranges::sort(moves, {}, [](const Move& move) { return std::pair(-std::ssize(move.leaves), move.name); });
  return moves;
}

}  // namespace cleave
