#include <algorithm>

#include "ir/builder.h"
#include "support/guard.h"
#include "transform/prune/assemble.h"
#include "transform/prune/index/state.h"

namespace cleave {
namespace {

/// Whether a node's input takes None.
bool is_optional(const jit::Use& use) {
  const c10::FunctionSchema* schema = use.user->kind() == prim::Return ? nullptr : use.user->maybeSchema();
  return schema != nullptr && use.offset < schema->arguments().size() &&
         schema->arguments()[use.offset].type()->kind() == c10::TypeKind::OptionalType;
}

/// Takes a result off an `If`, or off a `Loop` whose body does nothing with it but pass it on.
bool erase_from_region(jit::Node* node, std::size_t result) {
  if (node->kind() == prim::If) {
    for (jit::Block* block : node->blocks()) {
      block->eraseOutput(result);
    }
  } else if (node->kind() == prim::Loop) {
    jit::Block* body = node->blocks()[0];
    const auto passes_on = [&](const jit::Use& use) {
      return use.user == body->return_node() && use.offset == result + 1;
    };
    if (!std::ranges::all_of(body->inputs()[result + 1]->uses(), passes_on)) {
      return false;
    }
    body->eraseOutput(result + 1);
    body->eraseInput(result + 1);
    node->removeInput(result + 2);
  } else {
    return false;
  }
  node->eraseOutput(result);
  return true;
}

}  // namespace

void DependencyIndex::want(const std::vector<Value*>& values) {
  jit::Graph& graph = *state_->program.graph;
  for (const Value* value : values) {
    state_->values.check(value);
    if (enclosing(value->node()) != nullptr) {
      fail("{} cannot be returned: it is made inside a branch or a loop\n  want that node's result, or use prune",
           name(value));
    }
  }
  graph.block()->removeAllOutputs();
  for (Value* value : values) {
    graph.registerOutput(value);
  }
}

void DependencyIndex::crop_input(Node* node, Value* value) {
  state_->values.check(value);
  if (const std::vector<Value*> read = reads(node); std::ranges::count(read, value) == 0) {
    fail("cannot crop {} from {}, which does not read it\n  it reads: {}", name(value), name(node),
         fmt::join(c10::fmap(read, [&](const Value* each) { return name(each); }), ", "));
  }
  jit::use_list uses = value->uses();
  std::erase_if(uses, [&](const jit::Use& use) { return !is_within(state_->reader_of(use), node); });
  std::ranges::sort(uses, std::greater{}, &jit::Use::offset);
  jit::Graph& graph = *state_->program.graph;
  for (const jit::Use& use : uses) {
    if (use.user->kind() == prim::ListConstruct) {
      use.user->removeInput(use.offset);
      continue;
    }
    Node* filler = is_optional(use) ? graph.createNone() : graph.createUninitialized(value->type());
    if (filler->kind() == prim::Uninitialized) {
      filler->s_(c10::attr::name, fmt::format("{} was cropped from {}", name(value), name(node)));
    }
    use.user->replaceInput(use.offset, graph.prependNode(filler)->output());
    state_->points_to.add_values(filler);
  }
  for (const jit::Use& use : uses) {
    state_->reconnect(use.user);
  }
}

jit::Value* DependencyIndex::crop_output(Node* node, Value* value) {
  check(node);
  state_->values.check(value);
  if (value->node() != node) {
    const bool in_place = std::ranges::count(writes(node), value) > 0;
    fail("cannot crop {} from {}, which {}\n  {}", name(value), name(node),
         in_place ? "writes to it in place" : "does not make it",
         in_place ? "remove the node, or crop its input" : "writes() lists what a node makes");
  }
  Value* input = value->hasUses() || state_->reserved.contains(value) ? state_->turn_into_input(value) : nullptr;
  state_->forget(value);
  const Value* carried = node->kind() == prim::Loop ? node->blocks()[0]->inputs()[value->offset() + 1] : nullptr;
  const auto number = static_cast<std::int64_t>(value->unique());
  if (!state_->reserved.contains(carried) && erase_from_region(node, value->offset())) {
    state_->forget(carried);
    state_->reconnect(node);
  } else {
    std::vector<std::int64_t> cropped =
        node->hasAttribute(cropped_results()) ? node->is(cropped_results()) : std::vector<std::int64_t>();
    cropped.push_back(number);
    node->is_(cropped_results(), std::move(cropped));
  }
  return input;
}

void DependencyIndex::remove(Node* node, const std::vector<Value*>& reserved) {
  check(node);
  for (const Value* value : reserved) {
    state_->values.check(value);
  }
  const auto is_reserved = [&](const Value* value) {
    return state_->reserved.contains(value) || std::ranges::count(reserved, value) > 0;
  };
  for (const Value* output : node->outputs()) {
    if (output->hasUses() && !is_reserved(output)) {
      const Node* reader = state_->reader_of(output->uses().front());
      fail("cannot remove {}: {} still reads {}\n  remove or crop that first, or reserve the value to make it an input",
           name(node), state_->nodes.contains(reader) ? name(reader) : "the block's result", name(output));
    }
  }
  if (!reserved.empty()) {
    for (const Value* read : reads(node)) {
      if (is_reserved(read)) {
        state_->reserved.insert(read);
      }
    }
  }
  for (Value* output : node->outputs()) {
    if (is_reserved(output)) {
      state_->reserved.insert(output);
      state_->turn_into_input(output);
    }
  }
  state_->forget(node);
  std::vector<Node*> lists = c10::fmap(node->inputs(), [](Value* input) { return input->node(); });
  std::erase_if(lists,
                [&](const Node* each) { return each->kind() != prim::ListConstruct || state_->nodes.contains(each); });
  node->destroy();
  std::ranges::for_each(lists, &Node::destroy);
}

jit::Module DependencyIndex::module() const {
  if (!state_->module) {
    fail("the index is of a graph, so it has no module\n  index a module, or take graph()");
  }
  const jit::Module& original = *state_->module;
  return guarded("make the module", [&] {
    const std::shared_ptr<jit::Graph> graph = state_->program.graph->copy();
    for (const Node* node : graph->nodes()) {
      if (node->kind() == prim::Uninitialized && node->hasAttribute(c10::attr::name) && node->output()->hasUses()) {
        fail("the graph cannot run: {}, which needs it\n  remove that node first", node->s(c10::attr::name));
      }
    }
    Value* result = emit_pack(*graph, graph->outputs());
    graph->block()->removeAllOutputs();
    graph->registerOutput(result);
    check_can_prune(original, find_method(original, state_->program.method).function(), *graph);
    std::vector<std::string> paths;
    for (const Value* value : state_->reserved) {
      if (const auto attribute = state_->program.attributes.find(value);
          attribute != state_->program.attributes.end()) {
        paths.push_back(attribute->second.path);
      }
    }
    return assemble(original, {graph}, state_->arguments, paths);
  });
}

}  // namespace cleave
