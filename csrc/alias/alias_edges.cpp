#include "alias/alias_edges.h"

#include "alias/operators.h"
#include "ir/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

void add(std::vector<AliasEdge>& links, jit::Value* from, jit::Value* to, Operand* operand = nullptr) {
  const bool unrelated = (is_one_tensor(from->type()) && !holds_tensors(to->type())) ||
                         (is_one_tensor(to->type()) && !holds_tensors(from->type()));
  // One placeholder serves many unrelated branches, and must not join them.
  if (holds_mutables(from->type()) && holds_mutables(to->type()) && !unrelated && !from->mustBeNone() &&
      from->node()->kind() != prim::Uninitialized) {
    links.push_back({from, to, operand});
  }
}

void link_region(jit::Node* node, std::vector<AliasEdge>& links) {
  for (std::size_t i = 0; i < node->outputs().size(); ++i) {
    if (node->kind() == prim::If) {
      add(links, node->blocks()[0]->outputs()[i], node->output(i));
      add(links, node->blocks()[1]->outputs()[i], node->output(i));
      continue;
    }
    jit::Block* body = node->blocks()[0];
    add(links, node->input(i + 2), body->inputs()[i + 1]);
    add(links, body->outputs()[i + 1], body->inputs()[i + 1]);
    add(links, body->inputs()[i + 1], node->output(i));
  }
}

void link_views(jit::Node* node, Effect& effect, std::vector<AliasEdge>& links) {
  for (Operand& operand : effect.operands) {
    if (operand.viewed && !effect.consumes) {
      for (jit::Value* output : node->outputs()) {
        add(links, operand.value(), output, &operand);
      }
      for (const Operand& target : effect.operands) {  // `set_` makes one input a view of another.
        if (target.written && !operand.written) {
          add(links, operand.value(), target.value(), &operand);
        }
      }
    }
  }
}

/// Host work may put any input into any result, or into the container that it writes to.
void link_host(jit::Node* node, const Effect& effect, std::vector<AliasEdge>& links) {
  std::vector<jit::Value*> containers;
  for (const Operand& target : effect.operands) {
    if (target.written && !is_tensor(target.value()->type())) {
      containers.push_back(target.value());
    }
  }
  for (const Operand& operand : effect.operands) {
    const bool is_new_scalar = is_scalar_arithmetic(node) && is_tensor(operand.value()->type()) && !operand.viewed;
    for (jit::Value* output : node->outputs()) {
      if (!is_new_scalar) {
        add(links, operand.value(), output);
      }
    }
    for (jit::Value* container : containers) {
      if (!operand.written) {
        add(links, operand.value(), container);
      }
    }
  }
}

}  // namespace

std::vector<AliasEdge> alias_edges_of(jit::Node* node, Effect& effect) {
  std::vector<AliasEdge> links;
  if (effect.kind == TaskKind::kRegion) {
    link_region(node, links);
  } else if (effect.kind == TaskKind::kCompute) {
    link_views(node, effect, links);
  } else if (node->inputs().empty() || !is_module(node->input(0)->type())) {
    link_host(node, effect, links);
  }
  return links;
}

}  // namespace cleave
