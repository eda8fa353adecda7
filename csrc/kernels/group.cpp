#include "kernels/group.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/library.h>

#include <algorithm>

#include "kernels/elementwise.h"
#include "kernels/lowering.h"
#include "support/fail.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;

c10::OperatorHandle find_operator(const Recipe::Operation& operation) {
  const std::size_t dot = operation.op.find('.');
  const std::optional<c10::OperatorHandle> found = c10::Dispatcher::singleton().findSchema(
      {operation.op.substr(0, dot), dot == std::string::npos ? "" : operation.op.substr(dot + 1)});
  if (!found || found->schema().arguments().size() != operation.operands.size()) {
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
  return tensor.defined() && kOrdinary.has_all(tensor.key_set()) &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) && !tensor._fw_grad(0).defined();
}

/// The recipe as a graph, whose inputs are the tensors, then the ints, then the floats. It writes to none of them.
std::shared_ptr<torch::jit::Graph> graph_of(const Recipe& recipe) {
  auto graph = std::make_shared<torch::jit::Graph>();
  std::map<Kind, std::vector<torch::jit::Value*>> values;
  for (const auto& [kind, type] :
       std::initializer_list<std::pair<Kind, c10::TypePtr>>{{Kind::kTensor, c10::TensorType::get()},
                                                            {Kind::kInt, c10::IntType::get()},
                                                            {Kind::kFloat, c10::FloatType::get()}}) {
    std::generate_n(std::back_inserter(values[kind]), recipe.count(kind),
                    [&, own = type] { return graph->addInput()->setType(own); });
  }
  for (const Recipe::Operation& operation : recipe.operations) {
    std::vector<torch::jit::Value*> inputs = c10::fmap(operation.operands, [&](const Recipe::Operand& operand) {
      return operand.kind == Kind::kLiteral ? graph->insertConstant(operand.literal)
                                            : values[operand.kind][operand.index];
    });
    if (is_in_place(operation.op) && operation.operands[0].kind == Kind::kTensor) {
      inputs[0] = graph->insert(c10::aten::clone, {inputs[0]});
    }
    const c10::Symbol op = c10::Symbol::fromQualString(operation.op.substr(0, operation.op.find('.')));
    values[Kind::kResult].push_back(graph->insertNode(graph->create(op, inputs))->output());
  }
  for (const std::size_t output : recipe.outputs) {
    graph->registerOutput(values[Kind::kResult][output]);
  }
  return graph;
}

template <bool kMany>
void call_fused(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  Arguments arguments;
  const c10::IValue floats = torch::jit::pop(*stack);
  const c10::IValue ints = torch::jit::pop(*stack);
  for (const c10::IValue& each : floats.toListRef()) {
    arguments.floats.push_back(each.toDouble());
  }
  for (const c10::IValue& each : ints.toListRef()) {
    arguments.ints.push_back(each.toInt());
  }
  for (const c10::IValue& each : stack->back().toListRef()) {
    arguments.tensors.push_back(each.toTensor());
  }
  stack->pop_back();  // With the list gone, a tensor at its last use has no other owner.
  Tensors outputs = FusedKernel::of(stack->back().toStringRef())(std::move(arguments));
  stack->back() = kMany ? c10::IValue(c10::List<at::Tensor>(outputs)) : c10::IValue(std::move(outputs.front()));
}

}  // namespace

FusedKernel::FusedKernel(Recipe recipe)
    : recipe_(std::move(recipe)),
      counts_{recipe_.count(Kind::kTensor), recipe_.count(Kind::kInt), recipe_.count(Kind::kFloat)},
      last_use_(counts_[0] + recipe_.operations.size(), 0) {
  std::optional<Expression> expression = lower(recipe_);
  if (!expression) {
    fail("a fused group has operators that this Cleave does not fuse\n  upgrade Cleave, or fuse the original again");
  }
  if (expression->norm) {
    norm_ = NormKernel::make(*expression);
  } else {
    elementwise_ = std::make_unique<Compiled>(*std::move(expression));
  }
  for (std::size_t operation = 0; operation < recipe_.operations.size(); ++operation) {
    operators_.push_back(find_operator(recipe_.operations[operation]));
    for (const auto& [kind, index, literal] : recipe_.operations[operation].operands) {
      if (kind == Kind::kTensor || kind == Kind::kResult) {
        last_use_[index + (kind == Kind::kResult ? counts_[0] : 0)] = operation;
      }
    }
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
    return run_as_script(std::move(arguments));
  }
  std::optional<Tensors> outputs = run_fused(arguments, machine);
  return outputs ? *std::move(outputs) : run_original(std::move(arguments));
}

std::optional<Tensors> FusedKernel::run_fused(Arguments& arguments, const Machine& machine) const {
  if (!std::ranges::all_of(arguments.tensors, is_bare)) {
    return std::nullopt;
  }
  if (norm_) {
    return norm_->run(arguments, machine);
  }
  return elementwise_ ? run_elementwise(*elementwise_, arguments, machine) : std::nullopt;
}

Tensors FusedKernel::run_original(Arguments arguments) const {
  Tensors& values = arguments.tensors;
  torch::jit::Stack stack;
  for (std::size_t operation = 0; operation < recipe_.operations.size(); ++operation) {
    for (const auto& [kind, index, literal] : recipe_.operations[operation].operands) {
      // clang-format off
      switch (kind) {
        case Kind::kTensor: stack.emplace_back(values[index]); break;
        case Kind::kResult: stack.emplace_back(values[counts_[0] + index]); break;
        case Kind::kInt: stack.emplace_back(arguments.ints[index]); break;
        case Kind::kFloat: stack.emplace_back(arguments.floats[index]); break;
        case Kind::kLiteral: stack.push_back(literal); break;
      }
      // clang-format on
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
    values.push_back(torch::jit::pop(stack).toTensor());
  }
  Tensors outputs;
  for (const std::size_t output : recipe_.outputs) {
    outputs.push_back(values[counts_[0] + output]);
  }
  return outputs;
}

/// Runs the operators as a TorchScript graph. Under autocast it inserts casts of its own, so it has to see them.
Tensors FusedKernel::run_as_script(Arguments arguments) const {
  std::call_once(scripted_,
                 [&] { script_ = std::make_shared<torch::jit::GraphFunction>("fused", graph_of(recipe_), nullptr); });
  torch::jit::Stack stack(arguments.tensors.begin(), arguments.tensors.end());
  stack.insert(stack.end(), arguments.ints.begin(), arguments.ints.end());
  stack.insert(stack.end(), arguments.floats.begin(), arguments.floats.end());
  script_->run(stack);
  Tensors outputs;
  for (const c10::IValue& output : stack) {
    outputs.push_back(output.toTensor());
  }
  return outputs;
}

void register_fused_operators() {}

// The operators are registered as composite, so that autograd and other devices see the original operators.
TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.def("fused(str recipe, Tensor[] tensors, int[] ints, float[] floats) -> Tensor",
              torch::CppFunction::makeFromBoxedFunction<&call_fused<false>>());
  library.def("fused_many(str recipe, Tensor[] tensors, int[] ints, float[] floats) -> Tensor[]",
              torch::CppFunction::makeFromBoxedFunction<&call_fused<true>>());
}

}  // namespace cleave
