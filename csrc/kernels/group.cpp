#include "kernels/group.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "kernels/derived.h"
#include "kernels/elementwise.h"
#include "kernels/layouts.h"
#include "kernels/lowering.h"
#include "support/fail.h"

namespace cleave {
namespace {

using layers::LayerKind;
using Kind = Recipe::Operand::Kind;

c10::OperatorHandle find_operator(const Recipe::Operation& operation) {
  const std::optional<c10::OperatorHandle> found = operation.in_this_torch();
  if (!found || found->schema().arguments().size() != operation.operands.size() ||
      found->schema().returns().size() != operation.results) {
    fail("a fused group uses {}, which this LibTorch lacks\n  fuse the original model again", operation.op);
  }
  return *found;
}

/// Whether a kernel may bypass the dispatcher: this is an ordinary CPU or meta tensor that autograd is not tracking.
bool is_bare(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary{DispatchKey::CPU,         DispatchKey::Meta,
                                          DispatchKey::AutogradCPU, DispatchKey::AutogradMeta,
                                          DispatchKey::AutocastCPU, DispatchKey::ADInplaceOrView};
  return !tensor.defined() ||
         (kOrdinary.has_all(tensor.key_set()) && !(tensor.requires_grad() && at::GradMode::is_enabled()) &&
          !tensor._fw_grad(0).defined());
}

/// Whether a mode, such as Cleave's sizing or a TorchDispatchMode, wants to see each operator.
bool is_observed() {
  constexpr c10::DispatchKeySet kUsual{c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView};
  return !kUsual.has_all(c10::impl::tls_local_dispatch_key_set().included_);
}

bool keeps_layouts(const std::optional<layers::Layer>& layer) {
  return layer && layers::keeps_layouts(layer->kind);
}

bool chooses_layouts(const std::optional<layers::Layer>& layer) {
  return layer && (layer->kind == LayerKind::kConvolution || layer->kind == LayerKind::kBatchNorm);
}

void restore_layouts(Tensors& tensors) {
  for (at::Tensor& tensor : tensors) {
    if (is_turned(tensor)) {
      tensor = tensor.contiguous();
    }
  }
}

/// The type of the items of a list argument, which may be optional.
c10::TypePtr item_type(const c10::FunctionSchema& schema, std::size_t argument) {
  c10::TypePtr type = schema.arguments()[argument].type();
  if (const auto optional = type->cast<c10::OptionalType>()) {
    type = optional->getElementType();
  }
  return type->expectRef<c10::ListType>().getElementType();
}

/// The recipe as a graph, whose inputs are the tensors, then the ints, then the floats. It writes to none of them.
std::shared_ptr<torch::jit::Graph> graph_of(const Recipe& recipe, const std::vector<c10::OperatorHandle>& operators,
                                            const std::vector<bool>& is_none = {}) {
  auto graph = std::make_shared<torch::jit::Graph>();
  std::map<Kind, std::vector<torch::jit::Value*>> values;
  for (const auto& [kind, type] :
       std::initializer_list<std::pair<Kind, c10::TypePtr>>{{Kind::kTensor, c10::TensorType::get()},
                                                            {Kind::kInt, c10::IntType::get()},
                                                            {Kind::kFloat, c10::FloatType::get()}}) {
    std::generate_n(std::back_inserter(values[kind]), recipe.count(kind),
                    [&, own = type] { return graph->addInput()->setType(own); });
  }
  for (std::size_t at = 0; at < is_none.size(); ++at) {
    values[Kind::kTensor][at] = is_none[at] ? graph->insertConstant(c10::IValue()) : values[Kind::kTensor][at];
  }
  const auto value_of = [&](const Recipe::Operand& operand) {
    return operand.kind == Kind::kLiteral ? graph->insertConstant(operand.literal)
                                          : values[operand.kind][operand.index];
  };
  for (std::size_t at = 0; at < recipe.operations.size(); ++at) {
    const Recipe::Operation& operation = recipe.operations[at];
    std::vector<torch::jit::Value*> inputs;
    inputs.reserve(operation.operands.size());
    for (const Recipe::Operand& operand : operation.operands) {
      inputs.push_back(operand.kind == Kind::kList
                           ? graph
                                 ->insertNode(graph->createList(item_type(operators[at].schema(), inputs.size()),
                                                                c10::fmap(operand.items, value_of)))
                                 ->output()
                           : value_of(operand));
    }
    if (is_in_place(operation.op) && operation.operands[0].kind == Kind::kTensor) {
      inputs[0] = graph->insert(c10::aten::clone, {inputs[0]});
    }
    const c10::Symbol op = c10::Symbol::fromQualString(operation.op.substr(0, operation.op.find('.')));
    for (torch::jit::Value* result : graph->insertNode(graph->create(op, inputs, operation.results))->outputs()) {
      values[Kind::kResult].push_back(result);
    }
  }
  for (const std::size_t output : recipe.outputs) {
    graph->registerOutput(values[Kind::kResult][output]);
  }
  return graph;
}

}  // namespace

FusedKernel::FusedKernel(Recipe recipe)
    : recipe_(std::move(recipe)),
      counts_{recipe_.count(Kind::kTensor), recipe_.count(Kind::kInt), recipe_.count(Kind::kFloat)},
      last_use_(counts_[0] + recipe_.operations.size() + recipe_.operations.back().results - 1, 0),
      layer_(layers::match_layer(recipe_)) {
  if (!has_kernel(recipe_)) {
    fail("a fused group has operators that this Cleave does not fuse\n  upgrade Cleave, or fuse the original again");
  }
  if (std::optional<Expression> expression =
          layer_ || recipe_.ending == Recipe::Ending::kKeep ? std::nullopt : lower(recipe_)) {
    if (expression->norm) {
      norm_ = NormKernel::make(*expression);
    } else {
      elementwise_ = std::make_unique<Compiled>(*std::move(expression));
    }
  }
  for (std::size_t operation = 0; operation < recipe_.operations.size(); ++operation) {
    operators_.push_back(find_operator(recipe_.operations[operation]));
    recipe_.operations[operation].for_each_operand([&](const Recipe::Operand& operand) {
      if (operand.kind == Kind::kTensor || operand.kind == Kind::kResult) {
        last_use_[operand.index + (operand.kind == Kind::kResult ? counts_[0] : 0)] = operation;
      }
    });
  }
  for (const std::size_t output : recipe_.outputs) {
    last_use_[counts_[0] + output] = SIZE_MAX;
  }
}

const FusedKernel& FusedKernel::of(const std::string& text) {
  static std::shared_mutex mutex;
  static auto* const kernels = new std::unordered_map<std::string, FusedKernel>();
  {
    const std::shared_lock lock(mutex);
    if (const auto found = kernels->find(text); found != kernels->end()) {
      return found->second;
    }
  }
  const std::unique_lock lock(mutex);
  return kernels->try_emplace(text, Recipe::parse(text)).first->second;
}

Tensors FusedKernel::operator()(Arguments arguments, const Machine& machine) const {
  if (counts_ != std::array{arguments.tensors.size(), arguments.ints.size(), arguments.floats.size()}) {
    fail("a fused group has the wrong number of inputs\n  fuse the original model again");
  }
  if (at::autocast::is_autocast_enabled(c10::kCPU) || at::autocast::is_autocast_enabled(c10::kCUDA)) {
    restore_layouts(arguments.tensors);
    return run_as_script(std::move(arguments));
  }
  // Where all its inputs are contiguous in the original, so are the results of an operator that keeps layouts.
  const auto is_contiguous_there = [](const at::Tensor& each) {
    return is_turned(each) || (each.defined() && each.is_contiguous());
  };
  const bool stays_turned =
      (elementwise_ || keeps_layouts(layer_)) && std::ranges::any_of(arguments.tensors, is_turned) &&
      (!layer_ || layers::suits_any_layout({recipe_.operations.front(), arguments})) &&
      std::ranges::all_of(arguments.tensors, is_contiguous_there) && std::ranges::all_of(arguments.tensors, is_bare);
  if (!stays_turned && !chooses_layouts(layer_)) {
    restore_layouts(arguments.tensors);
  }
  std::optional<Tensors> outputs = run_fused(arguments, machine);
  if (!outputs && !stays_turned) {
    restore_layouts(arguments.tensors);
  }
  Tensors results = outputs ? *std::move(outputs) : run_original(std::move(arguments));
  for (at::Tensor& result : stays_turned ? std::span(results.data(), results.size()) : std::span<at::Tensor>()) {
    turn_or_restore(result, recipe_.ending == Recipe::Ending::kPassOn);
  }
  return results;
}

std::optional<Tensors> FusedKernel::run_fused(Arguments& arguments, const Machine& machine) const {
  const Tensors& tensors = arguments.tensors;
  if (!std::ranges::all_of(tensors, is_bare)) {
    return std::nullopt;
  }
  if (norm_ || elementwise_) {
    if (!std::ranges::all_of(tensors, &at::Tensor::defined)) {
      return std::nullopt;
    }
    arguments.uses_arena = recipe_.ending != Recipe::Ending::kReturn;
    return norm_ ? norm_->run(arguments, machine) : run_elementwise(*elementwise_, arguments, machine);
  }
  if (is_observed() || std::ranges::any_of(tensors, &at::Tensor::is_meta)) {
    return std::nullopt;
  }
  if (recipe_.ending == Recipe::Ending::kKeep) {
    return run_kept(arguments);
  }
  std::optional<Tensors> results =
      layer_ && machine.routines != nullptr ? layers::run_layer({recipe_, *layer_, arguments, machine}) : std::nullopt;
  if (!results || results->size() == 1) {
    return results;
  }
  Tensors outputs;
  for (const std::size_t output : recipe_.outputs) {
    outputs.push_back((*results)[output]);
  }
  return outputs;
}

std::optional<Tensors> FusedKernel::run_kept(const Arguments& arguments) const {
  if (!std::ranges::all_of(arguments.tensors, &at::Tensor::defined)) {
    return std::nullopt;
  }
  const std::shared_ptr<const Tensors> kept =
      derived_from({arguments.tensors.data(), arguments.tensors.size()}, {this}, [&] {
        Arguments detached;  // A view of a weight would otherwise keep that weight, and so itself, alive.
        for (const at::Tensor& weight : arguments.tensors) {
          detached.tensors.push_back(weight.unsafeGetTensorImpl()->is_wrapped_number() ? weight : weight.tensor_data());
        }
        return run_original(std::move(detached));
      });
  return kept ? std::optional(*kept) : std::nullopt;
}

Tensors FusedKernel::run_original(Arguments arguments) const {
  Tensors& values = arguments.tensors;
  const auto value_of = [&](const Recipe::Operand& operand) -> c10::IValue {
    // clang-format off
    switch (operand.kind) {
      case Kind::kTensor: return values[operand.index].defined() ? values[operand.index] : c10::IValue();
      case Kind::kResult: return values[counts_[0] + operand.index];
      case Kind::kInt: return arguments.ints[operand.index];
      case Kind::kFloat: return arguments.floats[operand.index];
      default: return operand.literal;
    }
    // clang-format on
  };
  torch::jit::Stack stack;
  for (std::size_t operation = 0; operation < recipe_.operations.size(); ++operation) {
    for (const Recipe::Operand& operand : recipe_.operations[operation].operands) {
      if (operand.kind != Kind::kList) {
        stack.push_back(value_of(operand));
        continue;
      }
      c10::impl::GenericList list(item_type(operators_[operation].schema(), stack.size()));
      for (const Recipe::Operand& item : operand.items) {
        list.push_back(value_of(item));
      }
      stack.emplace_back(std::move(list));
    }
    for (std::size_t value = 0; value < values.size(); ++value) {
      if (last_use_[value] == operation) {
        values[value].reset();
      }
    }
    // Clone a shared target: TorchScript cannot see this write, and may have merged its target with an equal tensor.
    if (is_in_place(recipe_.operations[operation].op) &&
        (stack[0].toTensor().use_count() > 1 || stack[0].toTensor().storage().use_count() > 1)) {
      stack[0] = stack[0].toTensor().clone();
    }
    operators_[operation].callBoxed(stack);
    for (c10::IValue& result : stack) {
      values.push_back(std::move(result).toTensor());
    }
    stack.clear();
  }
  Tensors outputs;
  for (const std::size_t output : recipe_.outputs) {
    outputs.push_back(values[counts_[0] + output]);
  }
  return outputs;
}

std::shared_ptr<torch::jit::Graph> FusedKernel::graph() const {
  return graph_of(recipe_, operators_);
}

/// Runs the operators as a TorchScript graph. Under autocast it inserts casts of its own, so it has to see them.
Tensors FusedKernel::run_as_script(Arguments arguments) const {
  const std::vector<bool> is_none =
      c10::fmap(arguments.tensors, [](const at::Tensor& each) { return !each.defined(); });
  std::unique_lock lock(scripting_);
  std::shared_ptr<torch::jit::Function>& script = scripts_[is_none];
  if (!script) {
    script = std::make_shared<torch::jit::GraphFunction>("fused", graph_of(recipe_, operators_, is_none), nullptr);
  }
  lock.unlock();
  torch::jit::Stack stack(arguments.tensors.begin(), arguments.tensors.end());
  stack.insert(stack.end(), arguments.ints.begin(), arguments.ints.end());
  stack.insert(stack.end(), arguments.floats.begin(), arguments.floats.end());
  script->run(stack);
  Tensors outputs;
  for (const c10::IValue& output : stack) {
    outputs.push_back(output.toTensor());
  }
  return outputs;
}

bool has_kernel(const Recipe& recipe) {
  if (recipe.ending == Recipe::Ending::kKeep) {
    return recipe.count(Kind::kTensor) > 0 && recipe.count(Kind::kInt) + recipe.count(Kind::kFloat) == 0;
  }
  return layers::match_layer(recipe) || lower(recipe);
}

bool takes_turned_images(const Recipe& recipe) {
  if (const std::optional<layers::Layer> layer = layers::match_layer(recipe)) {
    return chooses_layouts(layer) || keeps_layouts(layer);
  }
  const std::optional<Expression> expression = lower(recipe);
  return expression && !expression->norm && recipe.ending != Recipe::Ending::kKeep;
}

}  // namespace cleave
