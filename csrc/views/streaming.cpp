#include "views/streaming.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/text.h"
#include "views/overview.h"

namespace cleave {

std::vector<TimedFetch> timed_fetches(const Plan& plan, const Located& located) {
  if (plan.fetches.empty()) {
    return {};
  }
  std::unordered_map<std::string_view, std::size_t> places;
  for (std::size_t at = 0; at < located.nodes.size(); ++at) {
    places[located.nodes[at]->name] = at;
  }
  const std::vector<Seconds> starts = starts_of(plan, located);
  std::vector<Seconds> link_free(plan.devices.size() + 1);
  std::vector<TimedFetch> fetches;
  for (const Plan::Fetch& fetch : plan.fetches) {
    if (!places.contains(fetch.node) || !places.contains(fetch.starts_before) || fetch.bytes == 0) {
      continue;
    }
    const std::size_t reader = places.at(fetch.node);
    const std::size_t first = places.at(fetch.starts_before);
    Seconds& free = link_free[device_of(plan, located.leaves[reader].label)];
    const Seconds start = std::min(std::max(free, starts[first] - located.nodes[first]->wait), starts[reader]);
    free = located.nodes[reader]->wait > 0 ? starts[reader] : std::min(start + fetch.time, starts[reader]);
    fetches.push_back({reader, fetch.bytes, start, free});
  }
  return fetches;
}

std::string describe_streaming(const Plan& plan) {
  if (plan.fetches.empty()) {
    return "";
  }
  double bytes = 0;
  Seconds time = 0;
  for (const Plan::Fetch& fetch : plan.fetches) {
    bytes += static_cast<double>(fetch.bytes);
    time += fetch.time;
  }
  Seconds waits = 0;
  for (const Plan::Node& node : plan.nodes) {
    waits += node.wait;
  }
  const auto in_file = std::ranges::count_if(plan.homes, [](const auto& entry) { return entry.second == "disk"; });
  return fmt::format("streams {} of {}{} in {}, of which the nodes wait for {}",
                     format_bytes(static_cast<Bytes>(std::min(bytes, 1e18))),
                     count_of(plan.homes.size(), "offloaded weight"),
                     in_file > 0 ? fmt::format(", {} of them from the model's file,", in_file) : "",
                     format_seconds(time), format_seconds(waits));
}

std::map<std::string, std::string> homes_under(const Plan& plan, const std::string& name) {
  const std::string path(name.find("::") == std::string::npos ? name : module_of(name, plan.methods));
  std::map<std::string, std::string> homes;
  for (const auto& entry : plan.homes) {
    if (name.empty() || entry.first == path || entry.first.starts_with(path + ".") ||
        entry.first.substr(0, entry.first.rfind('[')) == "constant of " + name) {
      homes.insert(entry);
    }
  }
  return homes;
}

}  // namespace cleave
