#include "transform/prune/outline.h"

#include <torch/csrc/jit/frontend/schema_matching.h>

#include <algorithm>
#include <ranges>
#include <span>

#include "ir/builder.h"
#include "ir/inline_calls.h"
#include "ir/passes.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

class Outliner {
 public:
  Outliner(const Program& flat, const CallResults& results, const Trimmed& trimmed)
      : flat_(flat), results_(results), trimmed_(trimmed) {
    number(flat.graph->block());
  }

  std::shared_ptr<jit::Graph> run() {
    Frame root = open("", nullptr);
    for (jit::Value* input : flat_.graph->inputs().slice(1)) {
      root.copies[input] = root.graph->addInput()->copyMetadata(input);
    }
    copy_block(root, flat_.graph->block(), root.graph->block());
    return root.graph;
  }

 private:
  /// A method that is being built, for the module at `path`.
  struct Frame {
    std::string path;
    jit::ScopePtr scope;
    std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
    std::unordered_map<const jit::Value*, jit::Value*> copies{};
    std::vector<jit::Value*> arguments{};  ///< The values of the flat graph that its inputs stand for.
  };

  struct Span {
    std::size_t first;
    std::size_t last;
  };

  void number(const jit::Block* block) {
    for (const jit::Node* node : block->nodes()) {
      const std::size_t first = ++count_;
      for (const jit::Block* inner : node->blocks()) {
        number(inner);
      }
      spans_[node] = {first, count_};
    }
    ++count_;
    spans_[block->return_node()] = {count_, count_};
  }

  Frame open(const std::string& path, jit::ScopePtr scope) const {
    Frame frame{path, std::move(scope)};
    frame.graph->addInput("self")->setType(trimmed_.modules.at(path).type());
    return frame;
  }

  /// Whether a node is a literal or an attribute read, which each method emits anew where it needs the value.
  [[nodiscard]] bool floats(const jit::Node* node) const {
    return is_literal(node) || (node->outputs().size() == 1 && flat_.attributes.contains(node->output()));
  }

  jit::Value* resolve(Frame& frame, jit::Value* value) const {
    if (const auto found = frame.copies.find(value); found != frame.copies.end()) {
      return found->second;
    }
    jit::Graph& graph = *frame.graph;
    if (is_literal(value->node())) {
      return frame.copies[value] = graph.prependNode(graph.createClone(value->node(), nullptr))->output();
    }
    const auto attribute = flat_.attributes.find(value);
    const std::string* path = attribute == flat_.attributes.end() ? nullptr : &attribute->second.path;
    if (path != nullptr && (*path == frame.path || is_under(*path, frame.path))) {
      return emit_attribute(frame, *path);
    }
    const bool has_new_class = path != nullptr && trimmed_.modules.contains(*path);
    frame.arguments.push_back(value);
    return frame.copies[value] =
               graph.addInput()->setType(has_new_class ? trimmed_.modules.at(*path).type() : value->type());
  }

  static jit::Value* emit_attribute(const Frame& frame, std::string_view path) {
    jit::Value* value = frame.graph->inputs()[0];
    for (const auto name : std::views::split(path.substr(frame.path.size()), '.')) {
      if (!name.empty()) {
        value = frame.graph->insertGetAttr(value, std::string(name.begin(), name.end()));
      }
    }
    return value;
  }

  /// The outermost call that a node is in, of a submodule of the frame's module. Null if there is none.
  [[nodiscard]] jit::ScopePtr call_of(const Frame& frame, jit::Node* node) const {
    jit::ScopePtr call;
    for (jit::ScopePtr scope = node->scope(); scope && scope != frame.scope && !scope->isRoot();
         scope = scope->parent()) {
      const std::string path = module_path(scope);
      if (is_under(path, frame.path) && trimmed_.modules.contains(path)) {
        call = scope;
      }
    }
    return call;
  }

  void copy_block(Frame& frame, jit::Block* block, jit::Block* target) {
    const jit::WithInsertPoint guard(target);
    std::vector<jit::Node*> nodes;
    std::ranges::copy_if(block->nodes().begin(), block->nodes().end(), std::back_inserter(nodes),
                         [&](const jit::Node* node) { return !floats(node); });
    copy_nodes(frame, nodes);
    for (jit::Value* output : block->outputs()) {
      target->registerOutput(resolve(frame, output));
    }
  }

  void copy_nodes(Frame& frame, std::span<jit::Node* const> nodes) {
    while (!nodes.empty()) {
      const jit::ScopePtr call = call_of(frame, nodes.front());
      std::size_t count = 1;
      while (call && count < nodes.size() && call_of(frame, nodes[count]) == call) {
        ++count;
      }
      if (call) {
        make_call(frame, call, nodes.first(count));
      } else {
        copy_node(frame, nodes.front());
      }
      nodes = nodes.subspan(count);
    }
  }

  void copy_node(Frame& frame, jit::Node* node) {
    const auto own = [&](jit::Value* value) { return resolve(frame, value); };
    jit::Node* copy = frame.graph->insertNode(frame.graph->createClone(node, own, /*copy_blocks=*/false));
    copy->setScope(frame.graph->current_scope());
    for (jit::Block* block : node->blocks()) {
      jit::Block* inner = copy->addBlock();
      for (jit::Value* input : block->inputs()) {
        frame.copies[input] = inner->addInput()->copyMetadata(input);
      }
      copy_block(frame, block, inner);
    }
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      frame.copies[node->output(i)] = copy->output(i);
    }
  }

  void make_call(Frame& caller, const jit::ScopePtr& call, std::span<jit::Node* const> nodes) {
    check_interrupt();
    Frame callee = open(module_path(call), call);
    copy_nodes(callee, nodes);
    const auto is_later = [&](const jit::Use& use) { return spans_.at(use.user).first > spans_.at(nodes.back()).last; };
    std::vector<jit::Value*> results;
    for (jit::Node* node : nodes) {
      std::ranges::copy_if(node->outputs(), std::back_inserter(results),
                           [&](const jit::Value* output) { return std::ranges::any_of(output->uses(), is_later); });
    }
    callee.graph->registerOutput(
        emit_pack(*callee.graph, c10::fmap(results, [&](const jit::Value* each) { return callee.copies.at(each); })));

    const jit::Module& module = trimmed_.modules.at(callee.path);
    const auto original = results_.find(call.get());
    const bool is_intact = original != results_.end() && results.size() == 1 && results[0] == original->second;
    std::string name(is_intact ? "forward" : kPartialCall);
    name += module.type()->hasMethod(name) ? std::to_string(module.type()->methods().size()) : "";
    add_method(module, name, callee.graph);
    std::vector<jit::Value*> arguments{emit_attribute(caller, callee.path)};
    for (jit::Value* each : callee.arguments) {
      arguments.push_back(resolve(caller, each));
    }
    const std::vector<jit::Value*> received =
        emit_unpack(caller.graph->insertMethodCall(name, {arguments, {callee.graph->outputs()[0]->type()}, {}, name}),
                    results.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      caller.copies[results[i]] = received[i];
    }
  }

  const Program& flat_;
  const CallResults& results_;
  const Trimmed& trimmed_;
  std::unordered_map<const jit::Node*, Span> spans_;
  std::size_t count_ = 0;
};

}  // namespace

std::shared_ptr<jit::Graph> outline_calls(const Program& flat, const CallResults& results, const Trimmed& trimmed) {
  return Outliner(flat, results, trimmed).run();
}

jit::Function& add_method(const jit::Module& module, const std::string& name,
                          const std::shared_ptr<jit::Graph>& graph) {
  jit::Function* method = define_function(*module._ivalue()->compilation_unit(),
                                          c10::QualifiedName(module.type()->annotation_str(), name), graph);
  module.type()->addMethod(method);
  return *method;
}

}  // namespace cleave
