#include "shard/host_code.h"

#include <algorithm>

#include <set>
#include "ir/node_kinds.h"

namespace cleave::shard {
namespace {

bool is_pure(const MethodAnalysis& method, const jit::Node* node) {
  const auto effect = method.effects.of.find(node);
  return effect == method.effects.of.end() || (effect->second.kind == TaskKind::kHost && !effect->second.side_effects &&
                                               std::ranges::none_of(effect->second.operands, &Operand::is_written));
}

/// Whether a branch goes by the inputs, and neither side does more than work out numbers or raise.
bool can_be_copied(const MethodAnalysis& method, jit::Node* branch) {
  return !method.effects.constants.values.contains(branch->input()) &&
         std::ranges::all_of(nodes_in(branch), [&](const jit::Node* node) {
           return !node->blocks().empty() || node->kind() == prim::RaiseException || is_pure(method, node);
         });
}

bool add_lines(const MethodAnalysis& method, jit::Node* node,
               const std::function<std::optional<bool>(const jit::Value*)>& decide, Trace& trace) {
  if (node->kind() != prim::If || can_be_copied(method, node)) {
    trace.lines.push_back({Trace::Line::Kind::kNode, node});
    return node->kind() == prim::If || is_pure(method, node);
  }
  const std::optional<bool> is_taken = decide(node->input());
  if (!is_taken) {
    return false;
  }
  trace.lines.push_back({Trace::Line::Kind::kEnter, node, *is_taken});
  for (jit::Node* inner : node->blocks()[*is_taken ? 0 : 1]->nodes()) {
    if (!add_lines(method, inner, decide, trace)) {
      return false;
    }
  }
  trace.lines.push_back({Trace::Line::Kind::kLeave, node, *is_taken});
  return true;
}

}  // namespace

std::vector<jit::Node*> nodes_in(jit::Node* node) {
  std::vector<jit::Node*> nodes{node};
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    for (jit::Block* block : nodes[at]->blocks()) {
      nodes.insert(nodes.end(), block->nodes().begin(), block->nodes().end());
      nodes.push_back(block->return_node());
    }
  }
  return nodes;
}

std::string Trace::decisions() const {
  std::string text;
  for (const Line& line : lines) {
    if (line.kind == Line::Kind::kEnter) {
      text += line.is_taken ? '1' : '0';
    }
  }
  return text;
}

std::optional<Trace> trace_host_code(const MethodAnalysis& method, jit::Node* node,
                                     const std::function<std::optional<bool>(const jit::Value*)>& decide) {
  Trace trace;
  return add_lines(method, node, decide, trace) ? std::optional(std::move(trace)) : std::nullopt;
}

bool asks_for_shape(const jit::Node* node) {
  const std::string_view name = short_name(node);
  return (name == "size" || name == "sym_size" || name == "dim" || name == "numel" || name == "sym_numel") &&
         (node->inputs().size() == 1 || is_literal(node->input(1)->node()));
}

bool may_raise(const jit::Node* node) {
  static const std::set<std::string_view> kSafe{
      "add", "sub", "mul",         "neg",           "eq",      "ne",     "lt",       "le", "gt",
      "ge",  "Int", "NumToTensor", "ListConstruct", "__not__", "__is__", "__isnot__"};
  return !is_literal(node) && !kSafe.contains(short_name(node));
}

jit::Value* emit_answer(jit::Node* query, const Shape& shape) {
  jit::Graph& graph = *query->owningGraph();
  const std::int64_t rank = std::ssize(shape);
  if (query->inputs().size() == 2) {
    const std::int64_t dim = jit::constant_as<std::int64_t>(query->input(1)).value_or(rank);
    if (dim < -rank || dim >= rank) {  // It raises, if it is ever reached.
      return graph.insert(aten::__getitem__, {emit_list(graph, shape), dim});
    }
    return shape[(dim + rank) % rank].emit(graph);
  }
  if (short_name(query).ends_with("size")) {
    return emit_list(graph, shape);
  }
  return (short_name(query) == "dim" ? Size(rank) : product(shape)).emit(graph);
}

}  // namespace cleave::shard
