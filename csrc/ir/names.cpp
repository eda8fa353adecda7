#include "ir/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "support/text.h"

namespace cleave {

std::string name_prefix(const std::string& method) {
  return method == "forward" ? "" : method + ":";
}

NodeNames name_nodes(const Program& program) {
  if (!program.names.empty()) {
    return program.names;
  }
  const std::string prefix = name_prefix(program.method);
  NodeNames names;
  std::unordered_map<std::string, int> counts;
  for_each_node(program.graph->block(), [&](const jit::Node* node) {
    if (!is_task(program, node)) {
      return;
    }
    // Splitting turns `cpu` and `cuda` into `to`, and a node must have the same name before and after.
    const std::string_view kind = node->kind().toQualString();
    const std::string_view op = kind == "aten::cpu" || kind == "aten::cuda" ? "aten::to" : kind;
    const std::string path = module_path(node);
    const std::string name = fmt::format("{}{}{}{}", prefix, path, path.empty() ? "" : "/", op);
    const int count = ++counts[name];
    names[node] = count > 1 ? fmt::format("{}#{}", name, count) : name;
  });
  return names;
}

std::string name_of_result(const std::string& node, const jit::Value* result) {
  return result->node()->outputs().size() == 1 ? node : fmt::format("{}[{}]", node, result->offset());
}

std::string argument_name(const std::string& value, const std::vector<c10::Argument>& taken) {
  std::string name;
  for (const char letter : value + "_out") {  // The ending avoids keywords, and the names that saved code relies on.
    const bool is_plain = letter > 0 && std::isalnum(letter) != 0;
    if (is_plain) {
      name += letter;
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  if (!is_identifier(name)) {
    name.insert(0, "_");
  }
  while (std::ranges::count(taken, name, &c10::Argument::name) > 0) {
    name += '_';
  }
  return name;
}

}  // namespace cleave
