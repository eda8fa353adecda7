#include "transform/prune/index/state.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "alias/operators.h"
#include "ir/constant_propagation.h"
#include "ir/names.h"
#include "ir/values.h"
#include "support/guard.h"

namespace cleave {
namespace {

bool is_cropped(const jit::Value* value) {
  const jit::Node* node = value->node();
  return node->hasAttribute(cropped_results()) &&
         std::ranges::count(node->is(cropped_results()), static_cast<std::int64_t>(value->unique())) > 0;
}

}  // namespace

c10::Symbol cropped_results() {
  return c10::Symbol::attr("cropped");
}

bool is_within(const jit::Node* node, const jit::Node* outer) {
  while (node != nullptr && node != outer) {
    node = enclosing(node);
  }
  return node != nullptr;
}

DependencyIndex::State::State(Program indexed, std::optional<jit::Module> of, std::vector<c10::Argument> declared)
    : program(std::move(indexed)),
      module(std::move(of)),
      arguments(std::move(declared)),
      constants(propagate_constants(program)),
      points_to(program, no_host_scalars) {
  jit::Graph& graph = *program.graph;
  for (const Node* node : all_nodes(graph)) {
    if (!node->blocks().empty() && node->kind() != prim::If && node->kind() != prim::Loop) {
      fail("cannot index a graph that holds {}, whose work Cleave cannot see\n  index it as it was scripted",
           node->kind().toQualString());
    }
  }
  const auto add_value = [&](Value* value, const std::string& name) {
    if (!is_cropped(value) && !(module && is_module(value->type()))) {
      values.add(value, module ? name : value->debugName());
    }
  };
  for (Value* input : graph.inputs()) {
    add_value(input, module && input->offset() > 0 ? arguments[input->offset() - 1].name() : "");
  }
  blocks.insert(graph.block());
  const NodeNames names = name_nodes(program);
  std::size_t constant_count = 0;
  for (Node* node : all_nodes(graph)) {
    const auto found = names.find(node);
    if (is_literal(node)) {
      if (is_weight(jit::toIValue(node->output()).value_or(c10::IValue()))) {
        add_value(node->output(), fmt::format("constant#{}", ++constant_count));
      }
    } else if (found == names.end() && module) {  // A read of an attribute, or a list that is part of its operator.
      if (const auto attribute = program.attributes.find(node->output()); attribute != program.attributes.end()) {
        add_value(node->output(), attribute->second.path);
      }
    } else {
      nodes.add(node, found == names.end() ? "list " + node->output()->debugName() : found->second);
      const std::string& name = nodes.name(node);
      for (Value* output : node->outputs()) {
        add_value(output, name_of_result(name, output));
      }
      for (jit::Block* block : node->blocks()) {
        blocks.insert(block);
        for (Value* input : block->inputs()) {
          add_value(input, fmt::format("{}/input[{}]", name, input->offset()));
        }
      }
      if (draws_randomly(node, constants)) {
        draw_number[node] = draws.size();
        draws.emplace(draws.size(), node);
      }
      reconnect(node);
    }
  }
}

void DependencyIndex::State::for_each_within(Node* node, const std::function<void(Node*)>& visit) const {
  visit(node);
  for (jit::Block* block : node->blocks()) {
    for_each_node(block, [&](Node* inner) {
      if (nodes.contains(inner)) {
        visit(inner);
      }
    });
  }
}

std::vector<Operand> DependencyIndex::State::writes_of(const Node* node) const {
  std::vector<Operand> writes;
  std::ranges::copy_if(connections.at(node).effect.operands, std::back_inserter(writes), &Operand::is_written_now);
  return writes;
}

std::vector<jit::Value*> DependencyIndex::State::aliases_of(const Value* target, Write kind) const {
  std::vector<Value*> aliases;
  for (const std::size_t point : points_to.graph().changed_by(target, kind)) {
    if (Value* value = points_to.graph().points[point].value) {
      aliases.push_back(value);
    }
  }
  return aliases;
}

void DependencyIndex::State::reconnect(Node* node) {
  if (node->kind() == prim::Return) {
    node = node->owningBlock()->owningNode();
  }
  if (node == nullptr) {
    return;
  }
  if (nodes.contains(node)) {
    // Unlike `find_effects`, this looks at no other node, so no later edit elsewhere can make it wrong.
    const TaskKind kind = computes_on_tensors(node) ? TaskKind::kCompute : TaskKind::kHost;
    Connection& connection = connections[node];
    points_to.remove_edges(connection.edges);
    connection.effect = {node->blocks().empty() ? kind : TaskKind::kRegion, operands_of(node, constants)};
    connection.edges = points_to.add_edges(node, connection.effect);
  }
  if (node->kind() == prim::ListConstruct) {
    for (const jit::Use& use : node->output()->uses()) {
      if (connections.contains(use.user)) {
        reconnect(use.user);
      }
    }
  }
}

jit::Node* DependencyIndex::State::reader_of(const jit::Use& use) const {
  const bool is_part = use.user->kind() == prim::ListConstruct && !nodes.contains(use.user);
  return is_part ? use.user->output()->uses().front().user : use.user;
}

jit::Value* DependencyIndex::State::turn_into_input(Value* value) {
  const std::string name = values.name(value);
  Value* input = program.graph->addInput()->copyMetadata(value);
  value->replaceAllUsesWith(input);
  points_to.add_argument(input);
  for (const jit::Use& use : input->uses()) {
    reconnect(use.user);
  }
  if (reserved.contains(value)) {
    reserved.insert(input);
  }
  forget(value);
  values.add(input, name);
  arguments.emplace_back(argument_name(name, arguments), value->type());
  return input;
}

void DependencyIndex::State::forget(const Value* value) {
  values.erase(value);
  reserved.erase(value);
  constants.values.erase(value);
}

void DependencyIndex::State::forget(Node* node) {
  for (jit::Block* block : node->blocks()) {
    blocks.erase(block);
    for (const Value* input : block->inputs()) {
      forget(input);
      points_to.forget(input);
    }
    for (Node* inner : block->nodes()) {
      forget(inner);
    }
  }
  for (const Value* output : node->outputs()) {
    forget(output);
    points_to.forget(output);
  }
  if (const auto draw = draw_number.extract(node)) {
    draws.erase(draw.mapped());
  }
  if (const auto connection = connections.extract(node)) {
    points_to.remove_edges(connection.mapped().edges);
  }
  nodes.erase(node);
}

DependencyIndex::DependencyIndex(const jit::Module& module, const std::string& method)
    : state_(guarded("index the module",
                     [&] {
                       jit::Function& function = find_method(module, method).function();
                       const std::vector<c10::Argument>& arguments = function.getSchema().arguments();
                       return std::make_shared<State>(
                           simplify(*jit::toGraphFunction(function).graph(), module._ivalue(), method), module,
                           std::vector(arguments.begin() + 1, arguments.end()));
                     })),
      block_(state_->program.graph->block()) {}

DependencyIndex::DependencyIndex(std::shared_ptr<jit::Graph> graph, const std::vector<Value*>& reserved)
    : state_(guarded("index the graph",
                     [&] {
                       if (!graph) {
                         fail("cannot index a null graph\n  pass a graph, or a module");
                       }
                       return std::make_shared<State>(Program{"forward", std::move(graph), {}}, std::nullopt,
                                                      std::vector<c10::Argument>());
                     })),
      block_(state_->program.graph->block()) {
  for (const Value* value : reserved) {
    state_->values.check(value);
    state_->reserved.insert(value);
  }
}

DependencyIndex::DependencyIndex(std::shared_ptr<State> state, jit::Block* block)
    : state_(std::move(state)), block_(block) {}

void DependencyIndex::check() const {
  if (!state_->blocks.contains(block_)) {
    fail("the block of this index is gone\n  the node that held it was removed");
  }
}

void DependencyIndex::check(const Node* node) const {
  check();
  state_->nodes.check(node);
  if (node->owningBlock() != block_) {
    fail("{} is in another block than this index\n  ask that block's, from blocks() or parent()", name(node));
  }
}

DependencyIndex::Node* DependencyIndex::node(const std::string& name) const {
  return state_->nodes.at(name);
}

DependencyIndex::Value* DependencyIndex::value(const std::string& name) const {
  return state_->values.at(name);
}

std::string DependencyIndex::name(const Node* node) const {
  return state_->nodes.name(node);
}

std::string DependencyIndex::name(const Value* value) const {
  return state_->values.name(value);
}

std::shared_ptr<jit::Graph> DependencyIndex::graph() const {
  return state_->program.graph;
}

}  // namespace cleave
