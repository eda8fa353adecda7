#include "transform/placed/assignments.h"

#include <algorithm>

#include "support/text.h"

namespace cleave::exported {
namespace {

/// A draw keeps the generator that it had: the caller's, or the host's if the program names the host.
c10::Device device_of_draw(const jit::Node* node, const Effect& effect, c10::Device caller) {
  for (const std::size_t input : device_inputs(node, effect)) {
    if (const auto named = jit::constant_as<c10::Device>(node->input(input)); named && named->is_cpu()) {
      return *named;
    }
  }
  return caller;
}

Assignment assignment_of(const jit::Node* node, const Analysis& analysis, const Layout& layout, c10::Device caller) {
  const MethodAnalysis& method = analysis.methods[0];
  const Effect& effect = method.effects.of.at(node);
  const TaskId task = analysis.task_of.at(node);
  const DeviceId label = layout.placement.device[task];
  Assignment assignment{.consumes = effect.consumes};
  if (effect.on_caller) {
    assignment.device = c10::kCPU;
  } else if (analysis.graph.tasks[task].on_caller || label == kNone<DeviceId>) {
    assignment.device = effect.draws ? device_of_draw(node, effect, caller) : caller;
  } else {
    assignment.device = layout.devices[label];
  }
  for (const Operand& operand : effect.operands) {
    const std::string& name = node->schema().arguments().at(operand.argument()).name();
    if (operand.access == Access::kOriginal || operand.access == Access::kHost) {
      assignment.access[name] = operand.access;
    }
    if (method.aliases.has_data_writers(operand.value())) {
      assignment.written_later.insert(name);
    }
    assignment.writes = assignment.writes || (operand.write == Write::kData && !effect.consumes);
  }
  return assignment;
}

}  // namespace

Assignments::Assignments(const JsonView& graph, const Analysis& analysis, const Layout& layout, c10::Device caller) {
  std::unordered_map<std::size_t, std::vector<const jit::Node*>> by_line;
  for (const jit::Node* node : analysis.methods[0].effects.order) {
    if (analysis.methods[0].effects.of.at(node).kind == TaskKind::kCompute && Listing::is_line(node->sourceRange())) {
      by_line[node->sourceRange().start()].push_back(node);
    }
  }
  const Listing listing(graph);
  visit_nodes(graph, [&](const JsonView& json) {
    Assignment& assignment = by_node_[&json.raw()];
    const std::vector<const jit::Node*>& nodes = by_line[listing.line_of(json).start()];
    if (nodes.empty()) {
      return;
    }
    // The importer may have added conversions around the operator itself.
    const std::string target = json["target"].text();
    const auto own = std::ranges::find_if(nodes, [&](const jit::Node* node) {
      return target.starts_with(fmt::format("torch.ops.{}.", replaced(node->kind().toQualString(), "::", ".")));
    });
    assignment = assignment_of(own == nodes.end() ? nodes.back() : *own, analysis, layout, caller);
  });
}

}  // namespace cleave::exported
