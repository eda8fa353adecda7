#include <cleave/fuse.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "cli/request.h"
#include "support/json.h"
#include "support/text.h"
#include "views/table.h"

namespace cleave::cli {
namespace {

/// "add_ relu_", from the names of a group's nodes.
std::string operators_of(const FusedGroup& group) {
  const auto bare = [](const std::string& node) {
    const std::size_t start = node.rfind(':') + 1;
    return node.substr(start, node.find('#', start) - start);
  };
  return fmt::format("{}", fmt::join(c10::fmap(group.nodes, bare), " "));
}

}  // namespace

std::string fuse(const Options& options) {
  protect_inputs(options, options.model);
  const torch::jit::Module module = load(options.model, c10::kCPU);
  const torch::jit::Module fused =
      cleave::fuse(module, example_for(module, options), {options.method, options.lone_ops, options.exact});
  save(fused, options.output);

  Json groups = Json::array();
  std::map<std::string, std::pair<Bytes, std::size_t>> kinds;
  Bytes total = 0;
  for (const FusedGroup& group : groups_of(fused)) {
    groups.push_back({{"name", group.name}, {"nodes", group.nodes}, {"bytes_saved", group.bytes_saved}});
    auto& [bytes, count] = kinds[operators_of(group)];
    bytes += group.bytes_saved;
    ++count;
    total += group.bytes_saved;
  }
  std::vector<std::pair<std::string, std::pair<Bytes, std::size_t>>> ranked(kinds.begin(), kinds.end());
  std::ranges::stable_sort(ranked, std::greater{}, [](const auto& kind) { return kind.second; });
  std::vector<std::vector<std::string>> rows{{"groups", "saved", "operators"}};
  for (const auto& [operators, totals] : ranked) {
    rows.push_back({std::to_string(totals.second), format_bytes(totals.first), operators});
  }
  return options.json
             ? format_json({{"bytes_saved", total}, {"groups", groups}})
             : fmt::format(
                   "{}{} save {} of reads and writes a call\nwrote {}, which loads only with Cleave's library\n",
                   groups.empty() ? "" : format_table("rrl", rows) + "\n", count_of(groups.size(), "group"),
                   format_bytes(total), printable(options.output));
}

}  // namespace cleave::cli
