#include "alias/alias_edges.h"

#include "alias/operators.h"
#include "ir/values.h"

namespace cleave {
namespace {

void add(std::vector<AliasEdge>& edges, jit::Value* from, jit::Value* to, Operand* operand = nullptr) {
  const bool unrelated = (is_one_tensor(from->type()) && !holds_tensors(to->type())) ||
                         (is_one_tensor(to->type()) && !holds_tensors(from->type()));
  // One None or Uninitialized value serves many unrelated branches, and edges from it would merge their alias sets.
  if (holds_mutables(from->type()) && holds_mutables(to->type()) && !unrelated && !from->mustBeNone() &&
      from->node()->kind() != prim::Uninitialized) {
    edges.push_back({from, to, operand});
  }
}

void add_region_edges(jit::Node* node, std::vector<AliasEdge>& edges) {
  for (std::size_t i = 0; i < node->outputs().size(); ++i) {
    if (node->kind() == prim::If) {
      add(edges, node->blocks()[0]->outputs()[i], node->output(i));
      add(edges, node->blocks()[1]->outputs()[i], node->output(i));
      continue;
    }
    jit::Block* body = node->blocks()[0];
    add(edges, node->input(i + 2), body->inputs()[i + 1]);
    add(edges, body->outputs()[i + 1], body->inputs()[i + 1]);
    add(edges, body->inputs()[i + 1], node->output(i));
  }
}

void add_view_edges(jit::Node* node, Effect& effect, std::vector<AliasEdge>& edges) {
  for (Operand& operand : effect.operands) {
    if (operand.viewed && !effect.consumes) {
      for (jit::Value* output : node->outputs()) {
        add(edges, operand.value(), output, &operand);
      }
      for (const Operand& target : effect.operands) {  // `set_` makes one input a view of another.
        if (target.is_written() && !operand.is_written()) {
          add(edges, operand.value(), target.value(), &operand);
        }
      }
    }
  }
}

/// A node that is no tensor operator may put any input into any result, or into the container that it writes to.
void add_host_edges(jit::Node* node, const Effect& effect, std::vector<AliasEdge>& edges) {
  std::vector<jit::Value*> containers;
  for (const Operand& target : effect.operands) {
    if (target.is_written() && !is_tensor(target.value()->type())) {
      containers.push_back(target.value());
    }
  }
  for (const Operand& operand : effect.operands) {
    const bool is_new_scalar = is_scalar_arithmetic(node) && is_tensor(operand.value()->type()) && !operand.viewed;
    for (jit::Value* output : node->outputs()) {
      if (!is_new_scalar) {
        add(edges, operand.value(), output);
      }
    }
    for (jit::Value* container : containers) {
      if (!operand.is_written()) {
        add(edges, operand.value(), container);
      }
    }
  }
}

}  // namespace

std::vector<AliasEdge> alias_edges_of(jit::Node* node, Effect& effect) {
  std::vector<AliasEdge> edges;
  if (effect.kind == TaskKind::kRegion) {
    add_region_edges(node, edges);
  } else if (effect.kind == TaskKind::kCompute) {
    add_view_edges(node, effect, edges);
  } else if (node->inputs().empty() || !is_module(node->input(0)->type())) {
    add_host_edges(node, effect, edges);
  }
  return edges;
}

}  // namespace cleave
