#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "support/text.h"
#include "views/overview.h"
#include "views/table.h"
#include "views/views.h"

namespace cleave {
namespace {

constexpr std::size_t kWidestName = 14;
constexpr std::size_t kBesideTheBar = 32;
constexpr std::size_t kMostStages = 24;
constexpr std::size_t kMostTransfers = 5;
constexpr std::size_t kLeastForModules = 30;

std::string memory_bars(const Plan& plan, bool in_colour) {
  std::size_t indent = 0;
  Bytes largest = 1;
  for (const Plan::Device& device : plan.devices) {
    indent = std::max(indent, std::min(width_of(one_line(device.name)), kWidestName));
    largest = std::max({largest, device.peak_bytes, capacity_of(device).value_or(0)});
  }
  const std::size_t cells = kColumns - indent - kBesideTheBar;
  std::string text;
  for (const Plan::Device& device : plan.devices) {
    struct Part {
      char mark;
      int colour;
      const char* name;
      Bytes bytes;
    };
    const std::optional<Bytes> capacity = capacity_of(device);
    const Bytes activations = std::max<Bytes>(
        device.peak_bytes - device.weight_bytes - device.cache_bytes - device.workspace_bytes - device.segment_bytes,
        0);
    std::string bar;
    std::string legend;
    std::size_t filled = 0;
    double share = 0;
    std::vector<Part> parts{{'#', 34, "weights", device.weight_bytes},
                            {'=', 32, device.streamed_bytes > 0 ? "in use" : "activations", activations},
                            {'+', 33, "workspace", device.workspace_bytes}};
    if (device.cache_bytes > 0) {
      parts.insert(parts.begin() + 1, {'%', 35, "cache", device.cache_bytes});
    }
    if (device.segment_bytes > 0) {
      parts.push_back({'~', 36, "allocator", device.segment_bytes});
    }
    for (const Part& part : parts) {
      const auto paint = [&](const std::string& marks) {
        return in_colour ? fmt::format("\x1b[{}m{}\x1b[0m", part.colour, marks) : marks;
      };
      share += static_cast<double>(part.bytes) / static_cast<double>(capacity.value_or(largest));
      const auto end = static_cast<std::size_t>(std::lround(std::min(share, 1.0) * static_cast<double>(cells)));
      bar += paint(std::string(end - filled, part.mark));
      legend += parts.size() > 3 && &part == &parts[2] ? "\n" + std::string(std::min<std::size_t>(indent, 8), ' ') : "";
      legend += fmt::format("  {} {} {}", paint({part.mark}), part.name, format_bytes(part.bytes));
      filled = end;
    }
    text += fmt::format("{} [{}{:<{}}{} {}{}\n", padded(one_line(device.name), indent, 'l'), bar, "", cells - filled,
                        capacity ? ']' : ' ', format_bytes(device.peak_bytes),
                        capacity ? fmt::format(" of {} {:.0f}%", format_bytes(*capacity), 100 * share) : ", no limit");
    text += fmt::format("{:<{}}{}\n", "", std::min<std::size_t>(indent, 8), legend);
    if (device.streamed_bytes > 0 || device.file_bytes > 0) {
      text +=
          fmt::format("{:<{}}{}{}\n", "", std::min<std::size_t>(indent, 8),
                      device.streamed_bytes > 0 ? "  streams " + format_bytes(device.streamed_bytes) + " a call" : "",
                      device.file_bytes > 0 ? "  leaves " + format_bytes(device.file_bytes) + " in the file" : "");
    }
  }
  return text;
}

/// The indices of the `count` largest items, in ascending order of index.
template <class T, class Size>
std::vector<std::size_t> largest(const std::vector<T>& items, std::size_t count, const Size& size) {
  std::vector<std::size_t> places(items.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater{}, [&](std::size_t at) { return std::invoke(size, items[at]); });
  places.resize(std::min(count, places.size()));
  std::ranges::sort(places);
  return places;
}

std::string stage_table(const Plan& plan) {
  const std::vector<Leaf> leaves = locate(plan).leaves;
  const std::vector<std::size_t> shown = largest(plan.stages, kMostStages, &Plan::Stage::time);
  std::vector<std::vector<std::string>> figures{{"stage", "device", "nodes", "time"}};
  for (const std::size_t at : shown) {
    const Plan::Stage& stage = plan.stages[at];
    const std::size_t ways = stage.logical_device_ids.size();
    figures.push_back({stage.name, ways > 1 ? fmt::format("{} +{}", stage.device, ways - 1) : stage.device,
                       std::to_string(std::ranges::count(leaves, at, &Leaf::label)), format_seconds(stage.time)});
  }
  const std::size_t room = std::max(room_beside(figures), kLeastForModules);
  std::unordered_map<std::size_t, std::vector<std::string_view>> names = main_names(leaves);
  std::vector<std::vector<std::string>> rows{figures[0]};
  rows[0].emplace_back("modules");
  for (std::size_t i = 0; i < shown.size(); ++i) {
    std::vector<std::string> beside = figures[i + 1];
    for (const std::string& line : summary_lines(names[shown[i]], room)) {
      rows.push_back(beside);
      rows.back().push_back(line);
      beside.assign(beside.size(), "");
    }
  }
  const std::size_t rest = plan.stages.size() - shown.size();
  return format_table("llrrl", rows) + (rest > 0 ? fmt::format("and {}\n", count_of(rest, "quicker stage")) : "");
}

std::string transfer_table(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{{"transfer", "from", "to", "size", "time"}};
  for (const std::size_t at : largest(plan.transfers, kMostTransfers, &Plan::Transfer::bytes)) {
    const Plan::Transfer& each = plan.transfers[at];
    rows.push_back({each.value, each.from, each.to, format_bytes(each.bytes), format_seconds(each.time)});
  }
  const std::size_t rest = plan.transfers.size() + 1 - rows.size();
  return format_table("lllrr", rows) + (rest > 0 ? fmt::format("and {}\n", count_of(rest, "smaller transfer")) : "");
}

}  // namespace

std::string format_plan(const Plan& plan, bool in_colour) {
  if (plan.stages.empty()) {
    return "no stages: the module has no operators\n";
  }
  std::string text = memory_bars(plan, in_colour) + "\n" + stage_table(plan) + "\n";
  text += plan.transfers.empty() ? "" : transfer_table(plan) + "\n";
  for (const std::string& line : findings(plan)) {
    text += wrapped(line);
  }
  return text;
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  return out << format_plan(plan, /*in_colour=*/false);
}

}  // namespace cleave
