#include "views/overview.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "plan/edits.h"
#include "support/text.h"
#include "views/bottleneck.h"
#include "views/cuts.h"
#include "views/streaming.h"
#include "views/table.h"

namespace cleave {
namespace {

/// Joins the names within `width` columns: as many as fit from the start, then "..." and the last.
std::string abridged(const std::vector<std::string_view>& names, std::size_t width) {
  const std::string last = one_line(names.back());
  std::string text = one_line(names.front());
  std::size_t shown = 1;
  for (; shown + 1 < names.size(); ++shown) {
    const std::string longer = text + ", " + one_line(names[shown]);
    if (width_of(longer) + width_of(last) + 5 > width) {
      break;
    }
    text = longer;
  }
  if (names.size() == 1) {
    return shortened(text, width);
  }
  const std::string_view joint = shown + 1 == names.size() ? ", " : " ... ";
  const std::size_t room = width - joint.size();
  // Each end may take half of the room, and what the other leaves of its half.
  text = shortened(text, room - width_of(shortened(last, std::max(room / 2, room - std::min(room, width_of(text))))));
  return fmt::format("{}{}{}", text, joint, shortened(last, room - width_of(text)));
}

std::string distance(const Plan& plan) {
  constexpr double kClose = 1e-6;
  const Plan::Objective& objective = plan.objective;
  const std::string value = fmt::format("estimated {} {}", objective_label(plan), format_seconds(objective.value));
  if (objective.lower_bound >= objective.value * (1 - kClose)) {
    return value + ", the least possible";
  }
  if (objective.lower_bound <= 0) {
    return value + ", with no lower bound known";
  }
  const double ratio = objective.value / objective.lower_bound;
  return fmt::format("{}, {} the lower bound of {}", value,
                     ratio < 2 ? fmt::format("{:.1f}% above", 100 * (ratio - 1)) : fmt::format("{:.1f} times", ratio),
                     format_seconds(objective.lower_bound));
}

}  // namespace

std::string_view colour_of(std::size_t device) {
  constexpr std::array kColours{"#7db8e8", "#f5b35c", "#74cba4", "#e09ac4", "#e3da6b", "#ab9fe6", "#ee9484", "#b5bec7"};
  return kColours[device % kColours.size()];
}

std::unordered_map<std::size_t, std::vector<std::string_view>> main_names(const std::vector<Leaf>& leaves) {
  std::unordered_set<std::string_view> is_leaf;
  std::unordered_map<std::size_t, std::size_t> counts;
  for (const Leaf& leaf : leaves) {
    is_leaf.insert(leaf.name());
    ++counts[leaf.label];
  }
  std::unordered_map<std::size_t, std::vector<std::string_view>> modules;
  std::unordered_map<std::size_t, std::vector<std::string_view>> all;
  for (const auto& [name, label] : cover(leaves)) {
    all[label].push_back(name);
    if (!is_leaf.contains(name)) {
      modules[label].push_back(name);
    }
  }
  for (auto& [label, names] : all) {
    const bool modules_hold_most = 2 * (names.size() - modules[label].size()) < counts[label];
    if (modules_hold_most) {
      names = std::move(modules[label]);
    }
  }
  return all;
}

std::unordered_map<std::size_t, std::string> summaries(const std::vector<Leaf>& leaves, std::size_t width) {
  std::unordered_map<std::size_t, std::string> result;
  for (const auto& [label, names] : main_names(leaves)) {
    result[label] = abridged(names, width);
  }
  return result;
}

std::vector<std::string> summary_lines(const std::vector<std::string_view>& names, std::size_t width) {
  if (names.empty()) {
    return {""};
  }
  const std::string first = one_line(names.front());
  const std::string last = one_line(names.back());
  const std::string_view joint = names.size() == 2 ? ", " : " ... ";
  if (names.size() == 1 || width_of(first) + joint.size() + width_of(last) <= width) {
    return {abridged(names, width)};
  }
  const std::string_view ending = joint.substr(0, joint.size() - 1);
  return {shortened(first, width - ending.size()) + std::string(ending), shortened(last, width)};
}

namespace {

/// Names the nodes with the largest bounds. Empty if no size is a bound.
std::string bounded_sizes(const Plan& plan) {
  constexpr std::size_t kMostNamed = 3;
  std::vector<std::pair<std::int64_t, std::string_view>> bounds;
  for (const Plan::Node& node : plan.nodes) {
    if (node.bound) {
      bounds.emplace_back(*node.bound, node.name);
    }
  }
  if (bounds.empty()) {
    const bool has_bounds = plan.sizing.method == "upper_bound" && !plan.sizing.nodes.empty();
    return has_bounds ? fmt::format("sizes are upper bounds: {} needs data", plan.sizing.nodes.front()) : "";
  }
  std::ranges::stable_sort(bounds, std::greater{}, [](const auto& each) { return each.first; });
  std::vector<std::string> named;
  for (std::size_t at = 0; at < std::min(bounds.size(), kMostNamed); ++at) {
    named.push_back(fmt::format("{} gives at most {}", bounds[at].second, bounds[at].first));
  }
  if (bounds.size() > named.size()) {
    named.push_back(fmt::format("and {} more", bounds.size() - named.size()));
  }
  return fmt::format("sizes that depend on data are upper bounds: {}", fmt::join(named, ", "));
}

}  // namespace

std::string label_of(const Plan::Device& device) {
  return device.name.starts_with(device.device) ? device.name : fmt::format("{} ({})", device.name, device.device);
}

std::string_view objective_label(const Plan& plan) {
  return plan.objective.name == "throughput" ? "time of the busiest device" : "latency";
}

std::vector<std::string> findings(const Plan& plan) {
  Bytes sent = 0;
  Seconds sending = 0;
  for (const Plan::Transfer& transfer : plan.transfers) {
    sent += std::min(transfer.bytes, INT64_MAX - sent);
    sending += transfer.time;
  }
  std::vector<std::string> lines{
      fmt::format("{}, {} of {} and {} in all", count_of(plan.stages.size(), "stage"),
                  count_of(plan.transfers.size(), "transfer"), format_bytes(sent), format_seconds(sending)),
      describe_streaming(plan), bottleneck(plan), distance(plan)};
  if (!plan.limits.empty()) {
    std::vector<std::string> limits;
    limits.reserve(plan.limits.size());
    for (const auto& [name, value] : plan.limits) {
      limits.push_back(fmt::format("{} {}", name, value));
    }
    lines.push_back(fmt::format("holds calls up to {}", fmt::join(limits, ", ")));
  }
  std::ranges::move(summarise_cuts(plan), std::back_inserter(lines));
  if (!plan.groups.empty()) {
    lines.push_back(count_of(plan.groups.size(), "fused group") + ", so the split loads only with Cleave's library");
  }
  if (plan.sizing.method == "example_run" && !plan.sizing.nodes.empty()) {
    lines.push_back(fmt::format("sizes are those of the example: {} needs data", plan.sizing.nodes.front()));
  }
  lines.push_back(bounded_sizes(plan));
  if (plan.sizing.calls > 0) {
    lines.push_back(
        fmt::format("the module's state grows with each call, and the plan holds the first {}", plan.sizing.calls));
  }
  if (edits_of(plan).any()) {
    lines.emplace_back(
        "the plan was edited, and these figures are from before; cleave plan MODEL --plan FILE computes them anew");
  }
  std::erase(lines, "");
  return lines;
}

Edges edges_of(const Plan& plan) {
  std::unordered_map<std::string_view, std::size_t> numbers;
  for (std::size_t stage = 0; stage < plan.stages.size(); ++stage) {
    numbers[plan.stages[stage].name] = stage;
  }
  for (std::size_t i = 0; i < kTerminals.size(); ++i) {
    numbers.try_emplace(kTerminals[i], plan.stages.size() + i);
  }
  Edges edges;
  const auto add = [&](std::string_view from, std::string_view to, Bytes bytes) {
    if (numbers.contains(from) && numbers.contains(to) && from != to) {
      Bytes& sum = edges[{numbers[from], numbers[to]}];
      sum += std::min(bytes, INT64_MAX - sum);
    }
  };
  for (const Plan::Transfer& each : plan.transfers) {
    add(each.from, each.to, each.bytes);
  }
  const Located located = plan.fetches.empty() ? Located() : locate(plan);
  for (const TimedFetch& each : timed_fetches(plan, located)) {
    add("weights", plan.stages[located.leaves[each.node].label].name, each.bytes);
  }
  for (const Plan::Stage& stage : plan.stages) {
    for (const std::string& earlier : stage.after) {
      add(earlier, stage.name, 0);
    }
  }
  return edges;
}

std::vector<Seconds> starts_of(const Plan& plan, const Located& located) {
  std::unordered_map<std::string_view, Seconds> receiving;
  for (const Plan::Transfer& transfer : plan.transfers) {
    receiving[transfer.to] += transfer.time;
  }
  std::vector<Seconds> next;
  next.reserve(plan.stages.size());
  for (const Plan::Stage& stage : plan.stages) {
    next.push_back(stage.start + receiving[stage.name]);
  }
  std::vector<Seconds> starts;
  for (std::size_t i = 0; i < located.nodes.size(); ++i) {
    const std::size_t stage = located.leaves[i].label;
    next[stage] += located.nodes[i]->wait;
    starts.push_back(std::min(next[stage], plan.stages[stage].start + plan.stages[stage].time));
    next[stage] += located.nodes[i]->time;
  }
  return starts;
}

}  // namespace cleave
