#include "ir/inline_calls.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/constant_propagation.h>

#include <algorithm>
#include <vector>

#include "ir/builder.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave {
namespace {

/// Limits nesting, because Cleave's passes and LibTorch recurse on blocks and could overflow the stack.
constexpr int kDeepest = 500;

constexpr std::string_view kFlatCall = "flat_call::";

bool is_flat_call(const jit::ScopePtr& scope) {
  return scope && !scope->isRoot() && std::string_view(scope->name().toQualString()).starts_with(kFlatCall);
}

/// Tracing gives a module's second call the method `forward1`.
bool is_forward(std::string_view method) {
  constexpr std::string_view kName = "forward";
  return method.starts_with(kName) && method.find_first_not_of("0123456789", kName.size()) == std::string_view::npos;
}

/// Whether a node was compiled from source text. A traced node's source range is a whole stack trace, or is empty.
bool was_scripted(const jit::Node* node) {
  std::optional<jit::SourceRange> range = node->sourceRange();
  if (range->source() && range->source()->filename().value_or("").starts_with("code/")) {  // It was loaded from a file.
    range = range->findSourceRangeThatGenerated();
  }
  return range && range->source() && range->size() > 0 && range->size() < range->source()->size();
}

bool is_traced_call(const jit::Node* call, jit::GraphFunction& callee) {
  return !was_scripted(call) && !callee.qualname().qualifiedName().starts_with("__torch__.pruned.") &&
         std::ranges::none_of(all_nodes(*callee.graph()), was_scripted);
}

/// Evaluates a boolean operator whose inputs are all constants, such as `x is None`. Nullopt for any other node.
std::optional<c10::IValue> answer_of(const jit::Node* node) {
  const auto is_fixed = [](const jit::Value* input) {
    return input->node()->kind() == prim::Constant && (input->mustBeNone() || !holds_mutables(input->type()));
  };
  if (!node->kind().is_aten() || node->inputs().empty() || node->outputs().size() != 1 ||
      node->output()->type()->kind() != c10::TypeKind::BoolType || !std::ranges::all_of(node->inputs(), is_fixed) ||
      node->maybeOperator() == nullptr || node->hasSideEffects()) {
    return std::nullopt;
  }
  const std::optional<jit::Stack> results = jit::runNodeIfInputsAreConstant(node);
  return results ? std::optional(results->back()) : std::nullopt;
}

class Inliner {
 public:
  explicit Inliner(const CallReplacer& replace) : replace_(replace) {}

  Inlined run(jit::Graph& source, const c10::IValue& self) {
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
    return {graph_, std::move(calls_)};
  }

 private:
  struct Frame {
    std::unordered_map<jit::Value*, jit::Value*> values;
    jit::ScopePtr scope;
    std::unordered_map<const jit::Scope*, jit::ScopePtr> flat_calls{};  ///< The new scope for each of the callee's.
  };

  /// The scope for a node that has the scope `own` in its graph.
  static jit::ScopePtr scope_for(const jit::ScopePtr& own, Frame& frame) {
    if (!is_flat_call(own)) {
      return frame.scope;
    }
    if (!frame.flat_calls.contains(own.get())) {
      const std::string path = child_path(module_path(frame.scope), module_path(own));
      frame.flat_calls.emplace(own.get(), scope_for(own->parent(), frame)->push(c10::Symbol::scope(path)));
    }
    return frame.flat_calls.at(own.get());
  }

  jit::Value* end_flat_call(const std::vector<jit::Value*>& results, const jit::ScopePtr& scope) {
    jit::Value* result = emit_pack(*graph_, results);
    calls_.push_back({.path = module_path(scope),
                      .is_forward = true,
                      .result = result,
                      .last = graph_->insertPoint()->prev(),
                      .scope = scope,
                      .is_traced_tuple = results.size() > 1});
    return result;
  }

  std::vector<jit::Value*> copy_block(jit::Block* block, const std::vector<jit::Value*>& inputs, Frame& frame) {
    if (++depth_ > kDeepest) {
      fail("the model nests calls, branches and loops more than {} deep\n  trace it, or flatten that part", kDeepest);
    }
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
    --depth_;
    return mapped(block->outputs(), frame);
  }

  std::vector<jit::Value*> copy_node(jit::Node* node, Frame& frame) {
    if (node->kind() == prim::CallFunction) {
      jit::Function* callee = node->input(0)->type()->expectRef<c10::FunctionType>().function();
      return call_function(*callee, mapped(node->inputs().slice(1), frame), frame.scope);
    }
    if (jit::GraphFunction* callee = find_method(node, frame)) {
      return call_method(node, *callee, mapped(node->inputs(), frame), frame.scope);
    }
    if (node->kind() == prim::If && frame.values.at(node->input())->node()->kind() == prim::Constant) {
      const bool yes = jit::constant_as<bool>(frame.values.at(node->input())).value_or(false);
      return copy_block(node->blocks()[yes ? 0 : 1], {}, frame);
    }
    if (node->kind() == prim::unchecked_cast && *frame.values.at(node->input())->type() == *node->output()->type()) {
      return mapped(node->inputs(), frame);  // Saving leaves these behind, and they would hide a list's uses.
    }
    if (node->kind() == prim::profile || node->kind() == prim::profile_ivalue) {
      return mapped(node->inputs(), frame);
    }
    const jit::WithCurrentScope scope(*graph_, scope_for(node->scope(), frame));
    if (node->kind() == prim::TupleConstruct && node->hasAttribute(c10::attr::scope)) {
      return {end_flat_call(mapped(node->inputs(), frame), graph_->current_scope())};
    }
    if (node->kind() == prim::ConstantChunk) {  // The executor's form of `chunk`, which has no schema.
      jit::Value* chunks = graph_->insert(
          aten::chunk, {frame.values.at(node->input()), node->i(c10::attr::chunks), node->i(c10::attr::dim)});
      return graph_->insertNode(graph_->createListUnpack(chunks, node->outputs().size()))->outputs().vec();
    }
    if (node->kind() == prim::fork) {
      return {future_of(call(*node->g(c10::attr::Subgraph), mapped(node->inputs(), frame), frame.scope).front())};
    }

    jit::Node* copy = graph_->insertNode(
        graph_->createClone(node, [&](jit::Value* value) { return frame.values.at(value); }, /*copy_blocks=*/false));
    copy->setScope(graph_->current_scope());
    if (const std::optional<c10::IValue> answer = answer_of(copy)) {
      copy->destroy();
      return {graph_->insertConstant(*answer)};
    }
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
        modules_[copy->output()] = {child_path(owner.path, name), owner.value.toObjectRef().getAttr(name)};
      }
    }
    return copy->outputs().vec();
  }

  std::vector<jit::Value*> call(jit::Graph& callee, const std::vector<jit::Value*>& arguments, jit::ScopePtr scope) {
    Frame frame{{}, std::move(scope)};
    return copy_block(callee.block(), arguments, frame);
  }

  std::vector<jit::Value*> call_method(const jit::Node* node, jit::GraphFunction& method,
                                       std::vector<jit::Value*> arguments, const jit::ScopePtr& caller) {
    const auto found = modules_.find(arguments[0]);
    const Attribute module = found == modules_.end() ? Attribute() : found->second;
    arguments[0] = as_its_class(arguments[0]);
    if (module.path.empty() || module.path == module_path(caller)) {
      return call(*method.graph(), arguments, caller);
    }
    const jit::ScopePtr scope = caller->push(c10::Symbol::scope(module.path));
    std::vector<jit::Value*> results = call(*method.graph(), arguments, scope);
    const bool is_partial = method.name().starts_with(kPartialCall);
    calls_.push_back({module.path, is_partial || is_forward(method.name()), results.front(),
                      graph_->insertPoint()->prev(), scope, is_partial,
                      results.front()->type()->kind() == c10::TypeKind::TupleType && is_traced_call(node, method)});
    return results;
  }

  /// Inlines a function. If it is a forward hook that returns a value, that becomes the result of its module's `Call`.
  std::vector<jit::Value*> call_function(jit::Function& function, const std::vector<jit::Value*>& arguments,
                                         const jit::ScopePtr& scope) {
    if (jit::Value* const replaced = replace_ ? replace_(function, arguments) : nullptr) {
      return {replaced};
    }
    std::vector<jit::Value*> results = call(*jit::toGraphFunction(function).graph(), arguments, scope);
    const auto module = modules_.find(arguments.empty() ? nullptr : arguments[0]);
    if (module != modules_.end() && !results.front()->mustBeNone() &&
        module->second.value.toObjectRef().type()->findForwardHook(function.name()) != nullptr) {
      const auto forward = std::ranges::find(calls_.rbegin(), calls_.rend(), module->second.path, &Call::path);
      if (forward != calls_.rend()) {
        forward->result = results.front();
        forward->last = graph_->insertPoint()->prev();
      }
    }
    return results;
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

  /// Wraps a value in a future. An inlined fork runs at once, which is a valid schedule, but its users expect a future.
  jit::Value* future_of(jit::Value* value) {
    const auto identity = std::make_shared<jit::Graph>();
    identity->registerOutput(identity->addInput()->setType(value->type()));
    jit::Node* fork = graph_->insertNode(graph_->create(prim::fork, {value}))->g_(c10::attr::Subgraph, identity);
    return fork->output()->setType(c10::FutureType::create(value->type()));
  }

  static std::vector<jit::Value*> mapped(c10::ArrayRef<jit::Value*> values, const Frame& frame) {
    return c10::fmap(values, [&](jit::Value* value) { return frame.values.at(value); });
  }

  const CallReplacer& replace_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  Attributes modules_;
  std::vector<Call> calls_;
  int depth_ = 0;
};

}  // namespace

Inlined inline_calls(jit::Graph& graph, const c10::IValue& self, const CallReplacer& replace) {
  return Inliner(replace).run(graph, self);
}

jit::ScopePtr push_flat_call(const jit::ScopePtr& caller, const std::string& path) {
  return caller->push(c10::Symbol::fromQualString(std::string(kFlatCall) + path));
}

jit::Node* create_end_of_flat_call(const jit::ScopePtr& call, c10::ArrayRef<jit::Value*> results) {
  jit::Node* mark = results[0]->owningGraph()->createTuple(results)->i_(c10::attr::scope, 1);
  mark->setScope(call);
  return mark;
}

bool takes_gradients(const jit::Module& module, const std::string& method) {
  const Inlined inlined = inline_calls(*find_method(module, method).graph(), module._ivalue());
  return std::ranges::any_of(all_nodes(*inlined.graph), takes_gradient);
}

}  // namespace cleave
