#include <fmt/format.h>

#include <set>

#include "support/text.h"
#include "views/overview.h"
#include "views/table.h"

namespace cleave {
namespace {

constexpr std::size_t kLabelWidth = 48;

/// Graphviz reads escapes and entities in a quoted label.
std::string escaped(std::string_view text) {
  return replaced(replaced(replaced(elided(one_line(text), kLabelWidth), "\\", "\\\\"), "\"", "\\\""), "&", "&amp;");
}

}  // namespace

std::string Plan::to_dot() const {
  std::string text =
      "digraph plan {\n  node [shape=box, style=\"filled,rounded\", fontname=\"sans-serif\"];\n  edge "
      "[fontname=\"sans-serif\"];\n";
  std::unordered_map<std::size_t, std::string> held = summaries(locate(*this).leaves, kLabelWidth);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    text += fmt::format("  s{} [label=\"{} on {}\\n{}\\n{}\", fillcolor=\"{}\"];\n", i, escaped(stages[i].name),
                        escaped(stages[i].device), escaped(held[i]), format_seconds(stages[i].time),
                        colour_of(device_of(*this, i)));
  }
  std::set<std::size_t> terminals;
  for (const auto& [ends, bytes] : edges_of(*this)) {
    for (const std::size_t end : {ends.first, ends.second}) {
      if (end >= stages.size() && terminals.insert(end).second) {
        text +=
            fmt::format("  s{} [label=\"{}\", shape=plain, style=\"\"];\n", end, kTerminals.at(end - stages.size()));
      }
    }
    text += fmt::format("  s{} -> s{} [{}];\n", ends.first, ends.second,
                        bytes > 0 ? fmt::format("label=\" {}\"", format_bytes(bytes)) : "style=dashed");
  }
  return text + "}\n";
}

}  // namespace cleave
