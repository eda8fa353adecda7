#include "ir/program.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/common_subexpression_elimination.h>
#include <torch/csrc/jit/passes/constant_pooling.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/lower_tuples.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "ir/inline_calls.h"
#include "ir/lists.h"
#include "ir/passes.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave {
namespace {

[[noreturn]] void refuse(const std::string& task, const jit::Node* node, std::string_view what,
                         std::string_view remedy) {
  const std::string path = module_path(node);
  fail("cannot {}: {} {}\n  {}", task, path.empty() ? "it" : path, what, remedy);
}

/// Whether an autocast object was made with `enabled=False`.
bool is_disabled(const jit::Value* autocast) {
  return std::ranges::any_of(autocast->uses(), [](const jit::Use& use) {
    return use.user->kind() == prim::SetAttr && use.user->s(c10::attr::name) == "_enabled" &&
           !jit::constant_as<bool>(use.user->input(1)).value_or(true);
  });
}

/// `cpu()` and `cuda()` become `to`, whose device a stage can replace.
void spell_out_device(jit::Node* node) {
  if (node->kind() == c10::Symbol::aten("cpu") || node->kind() == c10::Symbol::aten("cuda")) {
    jit::Graph& graph = *node->owningGraph();
    const jit::WithInsertPoint guard(node);
    const c10::Device device(node->kind() == c10::Symbol::aten("cpu") ? c10::kCPU : c10::kCUDA);
    jit::Value* moved = graph.insert(aten::to, {node->input(), graph.insertConstant(device)});
    moved->node()->setScope(node->scope());
    node->output()->replaceAllUsesWith(moved);
    node->destroy();
  }
}

/// Runs LowerSimpleTuples. It ends by removing dead code, and wrongly removes a write that is visible only through a
/// container. So each write gets a temporary use, a `Print`, while the pass runs.
void lower_tuples(const std::shared_ptr<jit::Graph>& graph) {
  std::vector<jit::Node*> uses;
  for (jit::Node* node : all_nodes(*graph)) {
    if (const c10::FunctionSchema* schema = node->maybeSchema(); schema != nullptr && schema->is_mutable()) {
      uses.push_back(graph->create(prim::Print, node->inputs(), 0)->insertAfter(node));
    }
  }
  jit::LowerSimpleTuples(graph);
  std::ranges::for_each(uses, &jit::Node::destroy);
}

/// Moves the reads of attributes that are never reassigned to the top of the graph, and merges repeated reads.
Attributes hoist_attributes(jit::Graph& graph, const c10::IValue& self) {
  Attributes attributes = find_attributes(graph, self);
  std::map<std::pair<const jit::Value*, std::string>, jit::Value*> seen;
  std::vector<jit::Node*> reads;
  for (jit::Node* node : all_nodes(graph)) {
    if (node->outputs().size() != 1 || !attributes.contains(node->output())) {
      continue;
    }
    const std::string name = node->kind() == prim::GetAttr ? node->s(c10::attr::name) : "";
    if (const auto [first, is_new] = seen.try_emplace({node->input(), name}, node->output()); is_new) {
      reads.push_back(node);
    } else {
      attributes.erase(node->output());
      node->output()->replaceAllUsesWith(first->second);
      node->destroy();
    }
  }
  // Insert at the very front: many insertions in the middle of a block make LibTorch renumber all its nodes.
  for (jit::Node* node : std::views::reverse(reads)) {
    node->moveAfter(graph.param_node());
  }
  return attributes;
}

}  // namespace

std::vector<jit::Node*> all_nodes(jit::Graph& graph) {
  std::vector<jit::Node*> nodes;
  for_each_node(graph.block(), [&](jit::Node* node) { nodes.push_back(node); });
  return nodes;
}

jit::Method find_method(const jit::Module& module, const std::string& name) {
  if (!module.find_method(name)) {
    fail("the module has no method '{}'\n  it has: {}", name,
         fmt::join(c10::fmap(module.get_methods(), [](const jit::Method& each) { return each.name(); }), ", "));
  }
  return module.get_method(name);
}

Program prepare(const jit::Module& module, jit::Function& method) {
  return prepare(*jit::toGraphFunction(method).graph(), module._ivalue(), method.name());
}

Program prepare(jit::Graph& source, const c10::IValue& self, const std::string& name) {
  Program program = simplify(source, self, name);
  refuse_opaque(*program.graph, "split " + name);
  refuse_autocast(*program.graph, "split " + name);
  std::ranges::for_each(all_nodes(*program.graph), spell_out_device);
  return program;
}

bool is_autocast(const jit::Value* value) {
  return value->type()->kind() == c10::TypeKind::ClassType && value->type()->annotation_str().ends_with(".autocast");
}

void refuse_autocast(jit::Graph& graph, const std::string& task) {
  for_each_node(graph.block(), [&](const jit::Node* node) {
    if (node->kind() == prim::Enter && is_autocast(node->input()) && !is_disabled(node->input())) {
      refuse(task, node, "uses autocast, which casts differently on each kind of device",
             "trace it, which writes the casts out");
    }
  });
}

Program simplify(jit::Graph& source, const c10::IValue& self, const std::string& name) {
  return simplify_inlined(inline_calls(source, self).graph, self, name);
}

Program simplify_inlined(std::shared_ptr<jit::Graph> graph, const c10::IValue& self, const std::string& name) {
  // TorchScript's executor will run these passes on the split module, and the plan must see the resulting lifetimes.
  // Dead code is removed only here: a node that Cleave's passes leave dead may be a random draw that must still happen.
  with_stand_ins(*graph, hoist_attributes(*graph, self), [&] {
    jit::ConstantPropagationImmutableTypes(graph);
    jit::EliminateDeadCode(graph);
    lower_tuples(graph);
    unroll_appends(*graph);
    jit::ConstantPooling(graph);
    jit::EliminateCommonSubexpression(graph);
  });

  localise_argument_lists(*graph);
  auto attributes = hoist_attributes(*graph, self);
  hoist_weight_views(*graph, attributes);
  return {name, std::move(graph), std::move(attributes)};
}

void refuse_opaque(jit::Graph& graph, const std::string& task) {
  for_each_node(graph.block(), [&](const jit::Node* node) {
    const std::string_view kind = node->kind().toQualString();
    if (node->kind() == prim::PythonOp) {
      refuse(task, node, "calls back into Python", "script or trace that function, or mark it @torch.jit.unused");
    }
    if (node->kind() == prim::ModuleContainerIndex) {
      refuse(task, node, "indexes a ModuleList or a ModuleDict with a variable",
             "loop over the modules themselves, as in `for layer in self.layers`, or trace the model as it was before "
             "scripting");
    }
    if (node->kind() == prim::CallMethod && !is_native_class(node->input(0)->type())) {
      refuse(task, node, "calls an interface whose class is chosen at run time", "freeze or trace the module first");
    }
    if (kind.starts_with("prim::rpc_") || (node->hasAttribute(c10::attr::Subgraph) && node->kind() != prim::fork) ||
        kind.starts_with("prim::awaitable") ||
        (!node->blocks().empty() && node->kind() != prim::If && node->kind() != prim::Loop)) {
      refuse(task, node, fmt::format("holds {}, whose work Cleave cannot see", kind),
             "use the module as it was scripted");
    }
  });
}

Attributes find_attributes(jit::Graph& graph, const c10::IValue& self) {
  if (!self.isModule()) {
    return {};
  }
  const std::vector<jit::Node*> nodes = all_nodes(graph);
  std::set<std::pair<const c10::Type*, std::string>> rebound;
  for (jit::Node* node : nodes) {
    if (node->kind() == prim::SetAttr) {
      rebound.emplace(node->input(0)->type().get(), node->s(c10::attr::name));
    }
  }
  Attributes attributes{{graph.inputs()[0], {"", self}}};
  for (jit::Node* node : nodes) {
    const bool reads = node->kind() == prim::GetAttr;
    if ((!reads && node->kind() != prim::unchecked_cast) || !attributes.contains(node->input()) ||
        !is_module(node->input()->type())) {
      continue;
    }
    const Attribute& owner = attributes.at(node->input());
    if (!reads) {
      attributes[node->output()] = owner;
    } else if (const std::string& name = node->s(c10::attr::name);
               !rebound.contains({node->input()->type().get(), name})) {
      attributes[node->output()] = {child_path(owner.path, name), owner.value.toObjectRef().getAttr(name)};
    }
  }
  return attributes;
}

std::string module_path(const jit::Node* node) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Node::scope changes nothing, but is not const.
  return module_path(const_cast<jit::Node*>(node)->scope());
}

std::string module_path(const jit::ScopePtr& scope) {
  return !scope || scope->isRoot() ? "" : scope->name().toUnqualString();
}

std::string child_path(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : parent + "." + name;
}

bool is_under(std::string_view path, std::string_view parent) {
  return path.size() > parent.size() && path.starts_with(parent) && (parent.empty() || path[parent.size()] == '.');
}

bool is_literal(const jit::Node* node) {
  return node->kind() == prim::Constant || node->kind() == prim::Uninitialized;
}

bool is_task(const Program& program, const jit::Node* node) {
  return !is_literal(node) && !is_argument_list(node) &&
         !(node->outputs().size() == 1 && program.attributes.contains(node->output()));
}

const jit::Node* enclosing(const jit::Node* node) {
  return node->owningBlock()->owningNode();
}

jit::Node* outermost_loop(const jit::Node* node) {
  const jit::Node* loop = nullptr;
  while ((node = enclosing(node)) != nullptr) {
    if (node->kind() == prim::Loop) {
      loop = node;
    }
  }
  return const_cast<jit::Node*>(loop);  // NOLINT(cppcoreguidelines-pro-type-const-cast): as strchr does.
}

jit::Node* ancestor_in(jit::Node* node, const jit::Block* block) {
  while (node != nullptr && node->owningBlock() != block) {
    node = node->owningBlock()->owningNode();
  }
  return node;
}

}  // namespace cleave
