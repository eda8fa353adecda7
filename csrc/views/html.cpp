#include <algorithm>
#include <set>

#include "page.h"
#include "support/json.h"
#include "support/text.h"
#include "views/overview.h"
#include "views/short_names.h"
#include "views/streaming.h"
#include "views/views.h"

namespace cleave {
namespace {

constexpr std::size_t kPageModulesWidth = 110;

Json device_rows(const Plan& plan) {
  Json devices = Json::array();
  for (const Plan::Device& device : plan.devices) {
    devices.push_back({{"name", one_line(device.name)},
                       {"label", one_line(label_of(device))},
                       {"colour", colour_of(devices.size())},
                       {"capacity", capacity_of(device).value_or(0)},
                       {"weights", device.weight_bytes},
                       {"cache", device.cache_bytes},
                       {"streamed", device.streamed_bytes},
                       {"in_file", device.file_bytes},
                       {"workspace", device.workspace_bytes + device.segment_bytes},
                       {"peak", device.peak_bytes}});
  }
  return devices;
}

/// The first and the last of some names, each in all its lengths, of which the page takes the longest that fits.
Json ends_of(const std::vector<std::string_view>& names) {
  Json ends = Json::array();
  if (!names.empty()) {
    ends.push_back(shorter_forms(one_line(names.front())));
  }
  if (names.size() > 1) {
    ends.push_back(shorter_forms(one_line(names.back())));
  }
  return ends;
}

Json stage_rows(const Plan& plan, const Located& located) {
  std::unordered_map<std::size_t, std::string> modules = summaries(located.leaves, kPageModulesWidth);
  std::unordered_map<std::size_t, std::vector<std::string_view>> names = main_names(located.leaves);
  Json stages = Json::array();
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const Plan::Stage& stage = plan.stages[i];
    stages.push_back({{"name", one_line(stage.name)},
                      {"device", device_of(plan, i)},
                      {"start", stage.start},
                      {"time", stage.time},
                      {"modules", modules[i]},
                      {"ends", ends_of(names[i])}});
  }
  return stages;
}

/// Adds the reasons and the nodes. Each node is an array, whose order the page's script depends on.
void add_nodes(const Plan& plan, const Located& located, Json& data) {
  Json reasons = Json::array({""});
  std::unordered_map<std::string_view, std::size_t> reason_of;
  for (const Plan::Reason& reason : plan.reasons) {
    for (const std::string& node : reason.nodes) {
      reason_of[node] = reasons.size();
    }
    reasons.push_back(one_line(reason.why));
  }
  const std::vector<Seconds> starts = starts_of(plan, located);
  Json nodes = Json::array();
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const Plan::Node& node = *located.nodes[i];
    nodes.push_back(
        Json::array({one_line(node.name), one_line(module_of(node.name, plan.methods)), located.leaves[i].label,
                     starts[i], node.time, node.weight_bytes, node.memory_bytes, reason_of[node.name]}));
  }
  Json fetches = Json::array();
  for (const TimedFetch& fetch : timed_fetches(plan, located)) {
    std::set<std::string> homes;
    for (const auto& entry : homes_under(plan, located.nodes[fetch.node]->name)) {
      homes.insert(one_line(entry.second));
    }
    fetches.push_back(
        Json::array({fetch.node, fetch.bytes, fetch.start, fetch.end, located.nodes[fetch.node]->wait, homes}));
  }
  data["fetches"] = std::move(fetches);
  data["reasons"] = std::move(reasons);
  data["nodes"] = std::move(nodes);
}

}  // namespace

std::string Plan::to_html() const {
  const Located located = locate(*this);
  std::vector<std::string> lines = findings(*this);
  for (const Advice& each : advice) {
    lines.push_back(describe_advice(*this, each));
  }
  std::ranges::transform(lines, lines.begin(), one_line);
  Json edges = Json::array();
  for (const auto& [ends, bytes] : edges_of(*this)) {
    edges.push_back(Json::array({ends.first, ends.second, bytes}));
  }
  Json data{{"strategy", one_line(strategy)},       {"findings", lines},       {"devices", device_rows(*this)},
            {"stages", stage_rows(*this, located)}, {"terminals", kTerminals}, {"edges", std::move(edges)}};
  add_nodes(*this, located, data);
  // Escape "<", so that no name in the data can close the script element around it.
  return replaced(kPage, "{data}", replaced(data.dump(-1, ' ', /*ensure_ascii=*/true), "<", "\\u003c"));
}

}  // namespace cleave
