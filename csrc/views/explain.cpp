#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "plan/edits.h"
#include "support/fail.h"
#include "support/text.h"
#include "views/cuts.h"
#include "views/overview.h"
#include "views/streaming.h"
#include "views/table.h"
#include "views/views.h"

namespace cleave {
namespace {

constexpr std::size_t kMostPlaces = 10;
constexpr std::size_t kModulesWidth = 52;

using Reasons = std::unordered_map<std::string_view, std::string_view>;

/// Nodes that are on one device for one reason.
struct Place {
  std::string device;
  std::string why;
  std::vector<std::string_view> nodes{};
  Bytes weights = 0;
  Seconds time = 0;
  Bytes streamed = 0;
  Seconds wait = 0;
  Bytes most_weights = -1;
  std::string_view heaviest{};  ///< If its nodes' reasons differ in their figures, `why` is this one's.
  bool figures_differ = false;
};

/// A reason without its figures, if it is one that has them after a colon.
std::string_view kind_of(std::string_view why) {
  const bool has_figures = why.starts_with("has no room on ") || why.starts_with("would fit on ");
  return has_figures ? why.substr(0, why.find(": ")) : why;
}

bool is_meant(const Leaf& leaf, const std::string& name) {
  return name.empty() || std::ranges::count(leaf.holders, name) > 0 || operator_of(leaf.name()) == name;
}

[[noreturn]] void fail_for_name(const Located& located, const std::string& name) {
  std::set<std::string> known;
  for (const Leaf& leaf : located.leaves) {
    for (const std::string_view each : leaf.holders) {
      known.emplace(each);
    }
  }
  fail("the plan has no module, node or operator '{}' that runs on a device\n  the nearest are: {}", name,
       fmt::join(nearest(name, {known.begin(), known.end()}), ", "));
}

void add_places(const Plan& plan, const Located& located, Reasons& reasons, const std::string& name, Report& report) {
  std::vector<Place> places;
  std::map<std::pair<std::string_view, std::string_view>, std::size_t> numbers;
  std::vector<Leaf> leaves = located.leaves;
  std::vector<Bytes> streamed(leaves.size());
  for (const TimedFetch& fetch : timed_fetches(plan, located)) {
    streamed[fetch.node] = fetch.bytes;
  }
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const Plan::Node& node = *located.nodes[i];
    const std::string& device = plan.stages[leaves[i].label].device;
    leaves[i].label = leaves.size();
    if (is_meant(leaves[i], name)) {
      leaves[i].label = numbers.try_emplace({device, kind_of(reasons[node.name])}, places.size()).first->second;
      if (leaves[i].label == places.size()) {
        places.push_back({device, std::string(reasons[node.name])});
      }
      Place& place = places[leaves[i].label];
      place.nodes.push_back(node.name);
      place.weights += node.weight_bytes;
      place.time += node.time;
      place.streamed += streamed[i];
      place.wait += node.wait;
      place.figures_differ = place.figures_differ || place.why != reasons[node.name];
      if (node.weight_bytes > place.most_weights) {
        place.most_weights = node.weight_bytes;
        place.heaviest = node.name;
        place.why = reasons[node.name];
      }
    }
  }
  if (places.empty() && reasons.contains(name)) {
    report.json["places"].push_back(
        {{"name", name}, {"device", nullptr}, {"why", reasons[name]}, {"nodes", Json::array({name})}});
    report.text += wrapped(fmt::format("{} {}", name, reasons[name]));
  } else if (places.empty() && !name.empty() && homes_under(plan, name).empty() && describe_cuts(plan, name).empty()) {
    fail_for_name(located, name);
  }
  std::unordered_map<std::size_t, std::string> modules = summaries(leaves, kModulesWidth);
  for (std::size_t i = 0; i < places.size(); ++i) {
    const Place& place = places[i];
    report.json["places"].push_back({{"name", name},
                                     {"device", place.device},
                                     {"why", place.why},
                                     {"weight_bytes", place.weights},
                                     {"time", place.time},
                                     {"streamed_bytes", place.streamed},
                                     {"wait", place.wait},
                                     {"nodes", place.nodes}});
    if (i < kMostPlaces) {
      report.text += wrapped(fmt::format("on {}: {}", place.device, modules[i]));
      report.text += wrapped(fmt::format("{}, {} of weights, {}", count_of(place.nodes.size(), "node"),
                                         format_bytes(place.weights), format_seconds(place.time)),
                             2);
      if (place.streamed > 0) {
        report.text += wrapped(
            fmt::format("{} streamed, with {} of waits", format_bytes(place.streamed), format_seconds(place.wait)), 2);
      }
      const std::string_view kind = kind_of(place.why);
      report.text += wrapped(place.figures_differ
                                 ? fmt::format("each {}; for {}{}", kind, place.heaviest, place.why.substr(kind.size()))
                                 : fmt::format("{} {}", place.nodes.size() == 1 ? "it" : "each", place.why),
                             2);
    }
  }
  if (places.size() > kMostPlaces) {
    report.text +=
        fmt::format("and {}; name a module to see its own\n", count_of(places.size() - kMostPlaces, "more reason"));
  }
}

void add_homes(const Plan& plan, const std::string& name, Report& report) {
  constexpr std::size_t kMostNamed = 4;
  std::map<std::string, std::vector<std::string>> by_home;
  for (const auto& [weight, home] : homes_under(plan, name)) {
    report.json["homes"][weight] = home;
    by_home[home].push_back(weight);
  }
  for (auto& [home, weights] : by_home) {
    const std::size_t rest = weights.size() - std::min(weights.size(), kMostNamed);
    weights.resize(weights.size() - rest);
    report.text += wrapped(fmt::format("offloaded to {}: {}{}", home, fmt::join(weights, ", "),
                                       rest > 0 ? fmt::format(" and {} more", rest) : ""));
  }
}

void add_cuts(const Plan& plan, const std::string& name, Report& report) {
  for (const std::string& line : describe_cuts(plan, name)) {
    report.json["cuts"].push_back(line);
    report.text += wrapped(line);
  }
}

void add_fallbacks(const Plan& plan, const Located& located, Report& report) {
  struct Fallback {
    std::size_t nodes = 0;
    std::set<std::string> lacking;
    std::set<std::string> homes;
  };
  std::map<std::string_view, Fallback> by_operator;
  for (std::size_t i = 0; i < located.nodes.size(); ++i) {
    if (const Plan::Node& node = *located.nodes[i]; !node.unsupported_on.empty()) {
      Fallback& fallback = by_operator[operator_of(node.name)];
      ++fallback.nodes;
      fallback.lacking.insert(node.unsupported_on.begin(), node.unsupported_on.end());
      fallback.homes.insert(plan.stages[located.leaves[i].label].device);
    }
  }
  std::vector<std::vector<std::string>> rows{{"fallback", "nodes", "not supported on", "runs on"}};
  for (const auto& [op, each] : by_operator) {
    report.json["fallbacks"].push_back(
        {{"op", op}, {"nodes", each.nodes}, {"unsupported_on", each.lacking}, {"runs_on", each.homes}});
    rows.push_back({std::string(op), std::to_string(each.nodes), fmt::to_string(fmt::join(each.lacking, ", ")),
                    fmt::to_string(fmt::join(each.homes, ", "))});
  }
  report.text += "\n" + (by_operator.empty() ? "no operator forced a fallback\n" : format_table("lrll", rows));
}

void add_advice(const Plan& plan, Report& report) {
  report.text += '\n';
  for (const Plan::Advice& each : plan.advice) {
    report.json["advice"].push_back(
        {{"device", each.device}, {"more_bytes", each.more_bytes}, {"op", each.op}, {"value", each.value}});
    report.text += wrapped(describe_advice(plan, each));
  }
  if (plan.advice.empty()) {
    report.text += wrapped("the plan has no advice; to learn what would help most, plan with advise");
  }
}

}  // namespace

Report explain(const Plan& plan, const std::vector<std::string>& names) {
  const Located located = locate(plan);
  Reasons reasons;
  for (const Plan::Reason& reason : plan.reasons) {
    for (const std::string& node : reason.nodes) {
      reasons[node] = reason.why;
    }
  }
  Report report{{{"places", Json::array()}, {"fallbacks", Json::array()}, {"advice", Json::array()}}, {}};
  for (const std::string& name : names) {
    add_places(plan, located, reasons, name, report);
    add_homes(plan, name, report);
    add_cuts(plan, name, report);
  }
  if (names.empty()) {
    add_places(plan, located, reasons, "", report);
    add_homes(plan, "", report);
    add_cuts(plan, "", report);
    add_fallbacks(plan, located, report);
    add_advice(plan, report);
  }
  report.text += edits_of(plan).any() ? wrapped(findings(plan).back()) : "";
  return report;
}

std::string describe_advice(const Plan& plan, const Plan::Advice& advice) {
  if (advice.device.empty() && advice.op.empty()) {
    return "neither more memory on one device nor support for one more operator gave a quicker plan";
  }
  return fmt::format("with {}, the {} would be {}: {:.0f}% less",
                     advice.op.empty() ? fmt::format("{} more on {}", format_bytes(advice.more_bytes), advice.device)
                                       : "support for " + advice.op,
                     objective_label(plan), format_seconds(advice.value),
                     100 * (1 - (advice.value / plan.objective.value)));
}

}  // namespace cleave
