#include "transform/prune/assemble.h"

#include <algorithm>
#include <ranges>

#include "alias/effects.h"
#include "ir/builder.h"
#include "ir/passes.h"
#include "ir/values.h"
#include "support/fail.h"
#include "transform/split/rewrite.h"

namespace cleave {
namespace {

/// Adds keep-alive uses, so that the executor does not drop as dead a node that was kept for its random draw, or for a
/// write that shows only through a container or a loop-carried alias.
void protect(const Program& program) {
  const KnownConstants constants = propagate_constants(program);
  for (jit::Node* node : all_nodes(*program.graph)) {
    const bool is_used = std::ranges::any_of(node->outputs(), &jit::Value::hasUses);
    if (!is_task(program, node) || !node->blocks().empty() || node->hasSideEffects()) {
      continue;
    }
    std::vector<jit::Value*> values;
    if (!node->outputs().empty() && draws_randomly(node, constants)) {
      values.push_back(node->output(0));
    }
    if (!is_used) {
      for (const Operand& operand : operands_of(node, constants)) {
        // Uses are listed in the order in which they were made, so the last one tells whether any comes later.
        if (operand.is_written() && operand.updates_statistics) {
          values.assign(1, node->output(0));
        } else if (operand.is_written() && !operand.value()->uses().back().user->isAfter(node)) {
          values.push_back(operand.value());
        }
      }
    }
    const jit::WithInsertPoint point(node->next());
    const jit::WithCurrentScope scope(*program.graph, node->scope());
    std::ranges::for_each(values, emit_keep_alive);
  }
}

/// The attributes that a program computes with or assigns to, and the modules that its nodes come from.
std::unordered_set<std::string> used_paths(const Program& program) {
  std::unordered_set<std::string> paths;
  std::unordered_set<const jit::Scope*> seen;
  for (jit::Node* node : all_nodes(*program.graph)) {
    const auto attribute = program.attributes.find(node->outputs().size() == 1 ? node->output() : nullptr);
    if (attribute != program.attributes.end()) {
      if (node->output()->hasUses() && !attribute->second.value.isModule()) {
        paths.insert(attribute->second.path);
      }
    } else if (!is_literal(node)) {
      if ((node->kind() == prim::GetAttr || node->kind() == prim::SetAttr) && is_module(node->input(0)->type())) {
        paths.insert(child_path(program.attributes.at(node->input(0)).path, node->s(c10::attr::name)));
      }
      for (jit::ScopePtr scope = node->scope(); !scope->isRoot() && seen.insert(scope.get()).second;
           scope = scope->parent()) {
        paths.insert(module_path(scope));
      }
    }
  }
  return paths;
}

}  // namespace

void check_can_prune(const jit::Module& module, const jit::Function& method, jit::Graph& graph) {
  const std::string task = "prune " + method.name();
  if (is_split(*module.type())) {
    fail("cannot {}: the module, or a part of it, is split\n  prune the original, and split the result", task);
  }
  if (method.name() == "forward" &&
      !(module.type()->getForwardHooks().empty() && module.type()->getForwardPreHooks().empty())) {
    fail(
        "cannot {}: the module has hooks, which rely on its arguments and result\n"
        "  wrap it in another module, and prune that",
        task);
  }
  refuse_opaque(graph, task);
  const Attributes attributes = find_attributes(graph, module._ivalue());
  const auto check = [&](const jit::Node* node) {
    const bool accesses =
        node->kind() == prim::GetAttr || node->kind() == prim::SetAttr || node->kind() == prim::unchecked_cast;
    for (std::size_t i = 0; i < node->inputs().size(); ++i) {
      if (is_module(node->input(i)->type()) && (!accesses || i > 0 || !attributes.contains(node->input(i)))) {
        fail("cannot {}: it chooses a submodule at run time, or passes one around\n  freeze or trace the module first",
             task);
      }
    }
  };
  check(graph.return_node());
  for_each_node(graph.block(), [&](const jit::Node* node) {
    check(node);
    for (const jit::Block* block : node->blocks()) {
      check(block->return_node());
    }
  });
}

jit::Module assemble(const jit::Module& module, const Extract& extract, std::vector<c10::Argument> arguments,
                     const std::vector<std::string>& reserved) {
  const std::shared_ptr<jit::Graph>& graph = extract.graph;
  unfold_generators(*graph);
  const Program flat{"forward", graph, find_attributes(*graph, module._ivalue())};
  protect(flat);
  std::vector<jit::Node*> constants = all_nodes(*graph);
  const auto value_of = [](const jit::Node* node) { return jit::toIValue(node->output()).value_or(c10::IValue()); };
  std::erase_if(constants, [&](const jit::Node* node) {
    return node->kind() != prim::Constant || !node->output()->hasUses() || !is_weight(value_of(node));
  });
  const Trimmed trimmed = trim(module, used_paths(flat), reserved, c10::fmap(constants, value_of));
  for (std::size_t i = 0; i < constants.size(); ++i) {
    const c10::IValue& copy = trimmed.constants[i];
    if (copy.isTensor()) {
      constants[i]->t_(c10::attr::value, copy.toTensor());
    } else {
      constants[i]->ival_(c10::attr::value, copy);
    }
  }

  const std::shared_ptr<jit::Graph> forward = outline_calls(flat, extract.results, trimmed);
  bool may_default = true;  // Only the last arguments can be left out.
  for (c10::Argument& each : std::views::reverse(arguments)) {
    may_default = may_default && each.default_value();
    each = {each.name(), each.type(), each.N(), may_default ? each.default_value() : std::nullopt};
  }
  arguments.emplace(arguments.begin(), "self", trimmed.root.type());
  add_method(trimmed.root, "forward", forward)
      .setSchema({"forward", "", std::move(arguments), {c10::Argument("", forward->outputs()[0]->type())}});
  return trimmed.root;
}

}  // namespace cleave
