#include "analysis/inline_calls.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <vector>

#include "analysis/values.h"

namespace cleave {
namespace {

namespace prim = c10::prim;

class Inliner {
 public:
  std::shared_ptr<jit::Graph> run(jit::Graph& source, const c10::IValue& self) {
    std::vector<jit::Value*> inputs;
    for (jit::Value* input : source.inputs()) {
      inputs.push_back(graph_->addInput()->copyMetadata(input)->setType(c10::unshapedType(input->type())));
    }
    if (self.isObject()) {
      modules_[inputs.front()] = {"", self};
    }
    Frame frame{{}, graph_->current_scope()};
    for (jit::Value* output : copy_block(source.block(), inputs, frame)) {
      graph_->registerOutput(output);
    }
    return graph_;
  }

 private:
  struct Frame {
    std::unordered_map<jit::Value*, jit::Value*> values;
    jit::ScopePtr scope;
  };

  std::vector<jit::Value*> copy_block(jit::Block* block, const std::vector<jit::Value*>& inputs, Frame& frame) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      frame.values[block->inputs()[i]] = inputs[i];
    }
    for (jit::Node* node : block->nodes()) {
      if (node->kind() == prim::Constant && node->output()->type()->kind() == c10::TypeKind::FunctionType) {
        continue;
      }
      const std::vector<jit::Value*> outputs = copy_node(node, frame);
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        frame.values[node->output(i)] = outputs[i];
      }
    }
    return mapped(block->outputs(), frame);
  }

  std::vector<jit::Value*> copy_node(jit::Node* node, Frame& frame) {
    if (node->kind() == prim::CallFunction) {
      jit::Function* callee = node->input(0)->type()->expectRef<c10::FunctionType>().function();
      return call(*jit::toGraphFunction(*callee).graph(), mapped(node->inputs().slice(1), frame), frame.scope);
    }
    if (jit::GraphFunction* callee = find_method(node, frame)) {
      std::vector<jit::Value*> arguments = mapped(node->inputs(), frame);
      const auto module = modules_.find(arguments[0]);
      const jit::ScopePtr scope = module == modules_.end() ? frame.scope : scope_of(module->second.path);
      arguments[0] = as_its_class(arguments[0]);
      return call(*callee->graph(), arguments, scope);
    }
    if (node->kind() == prim::unchecked_cast && *frame.values.at(node->input())->type() == *node->output()->type()) {
      return mapped(node->inputs(), frame);  // Saving leaves these behind, and they would hide a list's uses.
    }
    if (node->kind() == prim::profile || node->kind() == prim::profile_ivalue) {
      return mapped(node->inputs(), frame);
    }
    if (node->kind() == prim::ConstantChunk) {  // The executor's form of `chunk`, which has no schema.
      jit::Value* chunks = graph_->insert(
          c10::aten::chunk, {frame.values.at(node->input()), node->i(c10::attr::chunks), node->i(c10::attr::dim)});
      return graph_->insertNode(graph_->createListUnpack(chunks, node->outputs().size()))->outputs().vec();
    }
    if (node->kind() == prim::fork) {
      return {future_of(call(*node->g(c10::attr::Subgraph), mapped(node->inputs(), frame), frame.scope).front())};
    }

    jit::Node* copy = graph_->insertNode(
        graph_->createClone(node, [&](jit::Value* value) { return frame.values.at(value); }, /*copy_blocks=*/false));
    copy->setScope(frame.scope);
    for (jit::Value* output : copy->outputs()) {
      // Tracing wrote the example's device into the types, and the executor would fold it into the transfers.
      output->setType(c10::unshapedType(output->type()));
    }
    for (jit::Block* block : node->blocks()) {
      jit::Block* inner = copy->addBlock();
      const jit::WithInsertPoint guard(inner);
      std::vector<jit::Value*> inputs;
      for (jit::Value* input : block->inputs()) {
        inputs.push_back(inner->addInput()->copyMetadata(input)->setType(c10::unshapedType(input->type())));
      }
      for (jit::Value* output : copy_block(block, inputs, frame)) {
        inner->registerOutput(output);
      }
    }
    if (copy->kind() == prim::GetAttr && is_module(copy->output()->type())) {
      if (const auto parent = modules_.find(copy->input()); parent != modules_.end()) {
        const std::string& name = copy->s(c10::attr::name);
        const Attribute& owner = parent->second;
        modules_[copy->output()] = {owner.path.empty() ? name : owner.path + "." + name,
                                    owner.value.toObjectRef().getAttr(name)};
      }
    }
    return copy->outputs().vec();
  }

  std::vector<jit::Value*> call(jit::Graph& callee, const std::vector<jit::Value*>& arguments, jit::ScopePtr scope) {
    Frame frame{{}, std::move(scope)};
    return copy_block(callee.block(), arguments, frame);
  }

  jit::GraphFunction* find_method(jit::Node* call, const Frame& frame) const {
    if (call->kind() != prim::CallMethod) {
      return nullptr;
    }
    const jit::Value* object = frame.values.at(call->input(0));
    const auto module = modules_.find(object);
    const c10::ClassTypePtr type =
        module == modules_.end() ? object->type()->cast<c10::ClassType>() : module->second.value.toObjectRef().type();
    if (!type) {
      return nullptr;
    }
    const std::string& name = call->s(c10::attr::name);
    jit::Function* method = type->hasMethod(name) ? type->findMethod(name) : type->findHook(name);
    return method == nullptr ? nullptr : jit::tryToGraphFunction(*method);
  }

  /// An interface has no attributes to read, so the module behind it is cast to its class.
  jit::Value* as_its_class(jit::Value* object) {
    if (object->type()->kind() != c10::TypeKind::InterfaceType) {
      return object;
    }
    const Attribute module = modules_.at(object);
    jit::Value* cast = graph_->insertUncheckedCast(object, module.value.toObjectRef().type());
    modules_[cast] = module;
    return cast;
  }

  /// A forked task now runs in line, which is one of the schedules that it had. Its users still expect a future.
  jit::Value* future_of(jit::Value* value) {
    const auto identity = std::make_shared<jit::Graph>();
    identity->registerOutput(identity->addInput()->setType(value->type()));
    jit::Node* fork = graph_->insertNode(graph_->create(prim::fork, {value}))->g_(c10::attr::Subgraph, identity);
    return fork->output()->setType(c10::FutureType::create(value->type()));
  }

  [[nodiscard]] jit::ScopePtr scope_of(const std::string& path) const {
    return path.empty() ? graph_->current_scope() : graph_->current_scope()->push(c10::Symbol::scope(path));
  }

  static std::vector<jit::Value*> mapped(c10::ArrayRef<jit::Value*> values, const Frame& frame) {
    return c10::fmap(values, [&](jit::Value* value) { return frame.values.at(value); });
  }

  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  std::unordered_map<const jit::Value*, Attribute> modules_;
};

}  // namespace

std::shared_ptr<jit::Graph> inline_calls(jit::Graph& graph, const c10::IValue& self) {
  return Inliner().run(graph, self);
}

}  // namespace cleave
