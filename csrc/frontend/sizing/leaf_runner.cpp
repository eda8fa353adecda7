#include "frontend/sizing/leaf_runner.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <array>
#include "alias/operators.h"
#include "cost/lookups.h"
#include "frontend/sizing/shape_rules.h"

namespace cleave {
namespace {

using jit::Stack;

/// With full counts, a run goes on without data from the first operator that would take more than this.
constexpr Bytes kMostBytesForFullCounts = Bytes{1} << 30;

std::vector<TensorInfo> tensors_in(const Stack& stack, const std::unordered_set<std::size_t>& skipped = {}) {
  std::vector<TensorInfo> tensors;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    for_each_tensor(stack[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_nested() && !skipped.contains(i)) {
        tensors.push_back(
            {std::string(c10::getDtypeNames(tensor.scalar_type()).first), tensor.sizes().vec(), dense_bytes(tensor)});
      }
    });
  }
  return tensors;
}

/// Whether a node stores into a container of the caller's. It counts as an operator only for the transfer it needs.
bool stores_in_argument(const Effect& effect) {
  return effect.on_caller && std::ranges::any_of(effect.operands, [](const Operand& operand) {
           return operand.is_written() && operand.access == Access::kAsItIs;
         });
}

at::Tensor blank_gradient(const at::Tensor& tensor) {
  return at::empty_like(tensor, tensor.options().device(at::kMeta));
}

/// What `autograd.grad` gives for a list of inputs, without data.
c10::IValue blank_gradients(const c10::IValue& inputs) {
  c10::List<std::optional<at::Tensor>> gradients;
  for_each_tensor(inputs, [&](const at::Tensor& input) { gradients.push_back(blank_gradient(input)); });
  return gradients;
}

bool reads_an_integer(const jit::Node* node, const Stack& stack) {
  const std::string_view name = short_name(node);
  return (name == "Int" || name == "IntImplicit" ||
          (name == "item" && c10::isIntegralType(stack[0].toTensor().scalar_type(), /*includeBool=*/false)));
}

/// Whether a node gives a view for some strides, and in a stage a copy for others.
bool regroups_elements(const jit::Node* node) {
  constexpr std::array kKinds{aten::view, aten::view_as, aten::reshape, aten::reshape_as, aten::flatten};
  return std::ranges::count(kKinds, node->kind()) > 0;
}

/// Whether a node is a `view` that its tensor's strides do not allow.
bool is_refused_view(const jit::Node* node, const Stack& stack) {
  if (node->kind() != aten::view || !stack[1].isIntList()) {
    return false;
  }
  const at::Tensor& tensor = stack[0].toTensor();
  return is_plain(tensor) && !at::detail::computeStride(tensor.sizes(), tensor.strides(),
                                                        at::infer_size(stack[1].toIntVector(), tensor.numel()));
}

}  // namespace

void LeafRunner::run(jit::Node* node, const Effect& effect) {
  recorder_.begin(context_.analysis.task_of.at(node));
  bool bounded = false;
  for (const Operand& operand : effect.operands) {
    const jit::Value* value = operand.value();
    const bool is_number = !holds_tensors(value->type()) || method_.effects.host_scalars.contains(value);
    bounded |= frame_[value].bounded;
    context_.summary.counts_steer |= frame_[value].bounded && is_number && effect.kind == TaskKind::kCompute;
  }
  if (bounded && !on_shapes && effect.kind == TaskKind::kCompute) {
    on_shapes = is_too_large_to_run(node, effect);
  }
  Stack stack = gather(node, effect);
  if (switches_grad_mode(node) || takes_gradient(node)) {
    frame_.outdate_all_copies();
    follow_with_block(node);
  }
  if (effect.kind == TaskKind::kCompute && !stores_in_argument(effect)) {
    bounded = compute(node, effect, stack) || bounded;
  } else {
    run_on_host(node, effect, stack);
  }
  for (const Operand& operand : effect.operands) {
    if (operand.is_written()) {
      frame_[operand.value()].bounded |= bounded && !is_tensor(operand.value()->type());
      if (operand.access != Access::kAsItIs) {
        frame_.note_write(operand.value());
      }
    }
  }
  for (std::size_t i = 0; i < node->outputs().size(); ++i) {
    frame_.bind(node->output(i), std::move(stack[i]), bounded);
  }
}

/// Runs a node that computes on no tensor, and notes what it does to containers.
void LeafRunner::run_on_host(jit::Node* node, const Effect& effect, Stack& stack) {
  for (const Operand& operand : effect.operands) {
    if (operand.is_written() && operand.holder == node) {
      ContainerEdit edit(node, stack, operand.offset, /*will_be_undone=*/recorder_.untaken());
      holds_.hold_removed(edit.container(), edit.displaced());
      if (recorder_.untaken()) {
        edits_.push_back(std::move(edit));
      }
    }
  }
  if (asks_for_device(node) && !method_.effects.host_tensors.contains(node->input())) {
    stack = {context_.on_caller};
  }
  if (node->kind() == prim::grad && on_shapes) {
    stack = {blank_gradient(stack[0].toTensor())};
    return;
  }
  const Stack parts = joins_lists(node) && holds_tensors(node->output()->type()) ? stack : Stack();
  runner_.run(node, stack);
  for (const c10::IValue& part : parts) {
    holds_.hand_over(part, stack[0]);
  }
}

void LeafRunner::undo_edits(std::size_t kept) {
  for (; edits_.size() > kept; edits_.pop_back()) {
    holds_.hold_removed(edits_.back().container(), edits_.back().undo());
  }
}

/// Imitates `with no_grad`. No `with` object's own methods are run, as they could do anything.
void LeafRunner::follow_with_block(const jit::Node* node) {
  if (node->kind() == prim::Enter) {
    outer_grad_modes.push_back(at::GradMode::is_enabled());
    at::GradMode::set_enabled(false);
  } else if (node->kind() == prim::Exit) {
    at::GradMode::set_enabled(outer_grad_modes.back());
    outer_grad_modes.pop_back();
  }
}

/// Tries an operator on shapes. Counts that multiply could otherwise fill the host's memory.
bool LeafRunner::is_too_large_to_run(jit::Node* node, const Effect& effect) {
  if (std::ranges::any_of(effect.operands, &Operand::is_written) || effect.on_caller || takes_gradient(node)) {
    return false;
  }
  DeepCopy drop_data([](const at::Tensor& tensor) { return is_plain(tensor) ? to_meta(tensor) : tensor; });
  const auto shapes_of = [&](const jit::Value* value) { return drop_data(frame_[value].value); };
  Stack stack;
  for (const jit::Value* input : node->inputs()) {
    if (is_argument_list(input->node())) {
      c10::impl::GenericList list(input->type()->containedType(0));
      std::ranges::transform(input->node()->inputs(), std::back_inserter(list), shapes_of);
      stack.emplace_back(std::move(list));
    } else {
      stack.push_back(shapes_of(input));
    }
  }
  for (const std::size_t input : device_inputs(node, effect)) {
    stack[input] = c10::Device(c10::kMeta);
  }
  try {
    return observe([&] { runner_.run(node, stack); }, {.with_trials = false}).most_allocated > kMostBytesForFullCounts;
  } catch (const std::exception&) {  // It needs data, so it is no operator that makes much of little.
    return false;
  }
}

Observation LeafRunner::run_observed(jit::Node* node, const Effect& effect, Stack& stack) {
  const RunOptions& options = context_.options;
  if (options.hook && !on_shapes) {
    options.hook(context_.analysis.task_of.at(node), node, effect, stack);
    return {};
  }
  const bool replaces_counts = on_shapes || options.mode == RunMode::kFullCounts;
  const CountChoice counts{
      replaces_counts ? bound_of(context_.analysis, node) : std::nullopt,
      options.only == kNone<TaskId> || options.only == context_.analysis.task_of.at(node) ? options.share : 1};
  if (counts.bound && reads_an_integer(node, stack)) {
    const std::int64_t number = counts.of(*counts.bound);
    stack = {number};
    return {.count = number, .has_count = true};
  }
  return observe([&] { runner_.run(node, stack); }, {.with_autograd = method_.effects.takes_gradients && !on_shapes,
                                                     .counts = counts,
                                                     .replaces_counts = replaces_counts,
                                                     .fills_masks = options.fills_masks});
}

/// Runs an operator, and records its results, workspace and flops. Returns whether a size is only an upper bound.
bool LeafRunner::compute(jit::Node* node, const Effect& effect, Stack& stack) {
  const TaskId task = context_.analysis.task_of.at(node);
  for (const std::size_t input : device_inputs(node, effect)) {
    stack[input] = c10::Device(on_shapes ? c10::kMeta : c10::kCPU);
  }
  std::unordered_set<std::size_t> scalars;  // A traced model's numbers, which are no tensors to its user.
  for (const Operand& operand : effect.operands) {
    if (operand.holder == node && method_.effects.host_scalars.contains(operand.value())) {
      scalars.insert(operand.offset);
    }
  }
  std::vector<TensorInfo> inputs = tensors_in(stack, scalars);
  const Bytes left_over = tape_.left_over();
  if (takes_gradient(node) && on_shapes) {  // In a branch that the example does not take.
    tape_.note_backward(nullptr, left_over);
    stack = node->kind() == aten::backward ? Stack() : Stack{blank_gradients(stack[1])};
    return false;
  }
  if (effect.follows_base) {
    const jit::Value* base = std::ranges::find_if(effect.operands, &Operand::viewed)->value();
    for_each_tensor(frame_[base].value, [&](const at::Tensor& tensor) { recorder_.run_beside(tensor); });
  }
  const bool with_autograd = method_.effects.takes_gradients && (!on_shapes || at::GradMode::is_enabled());
  const bool may_copy =
      regroups_elements(node) && effect.operands[0].access == Access::kCopy && is_expanded(stack[0].toTensor());
  if (method_.program.may_have_other_strides && is_refused_view(node, stack) &&
      effect.operands[0].access == Access::kCopy) {
    stack[0] = stack[0].toTensor().contiguous();  // The stage reshapes it.
  }
  const Stack arguments = with_autograd ? stack : Stack();

  const Observation seen = run_observed(node, effect, stack);
  if (may_copy) {  // If the input comes from another device, the stage reshapes it.
    stack[0] = stack[0].toTensor().clone();
  }
  std::vector<TensorInfo> outputs = tensors_in(stack);
  recorder_.step().traffic = indexed_traffic(node->kind().toQualString(), inputs, outputs);
  context_.sized.signatures[task].emplace(std::move(inputs), std::move(outputs));
  Bytes fresh = 0;
  for (const c10::IValue& result : stack) {
    fresh += recorder_.make(result);
  }
  // The executor turns `addmm` into `mm` and `add`.
  const Bytes intermediate = node->kind() == aten::addmm ? fresh : 0;
  recorder_.step().workspace = std::max<Bytes>(seen.most_allocated - fresh, 0) + intermediate + left_over;
  recorder_.step().cuda_workspace = seen.cuda_temporaries;
  recorder_.step().flops = seen.flops;
  if (takes_gradient(node)) {
    tape_.note_backward(&seen, left_over);
  } else if (with_autograd) {
    tape_.note_operator(arguments, stack, seen, fresh);
  }

  if (Kernels& kernels = context_.sized.graph.tasks[task].kernels;
      seen.lacks_cuda_kernel && kernels == Kernels::kEverywhere) {
    kernels = Kernels::kNotOnCuda;
  }
  context_.summary.has_counts |= seen.has_count;
  if (seen.count && !recorder_.untaken()) {
    context_.summary.bounds[task] = std::max(context_.summary.bounds[task], *seen.count);
  }
  return seen.count.has_value();
}

/// The node's arguments, with a use recorded for each tensor in them.
Stack LeafRunner::gather(jit::Node* node, const Effect& effect) {
  Stack stack;
  auto operand = effect.operands.begin();
  for (const jit::Value* input : node->inputs()) {
    if (operand != effect.operands.end() && operand->holder == node && operand->offset == stack.size()) {
      stack.push_back(take(node, effect, *operand++));
      continue;
    }
    c10::impl::GenericList list(input->type()->containedType(0));
    for (; operand != effect.operands.end() && operand->holder == input->node(); ++operand) {
      list.push_back(take(node, effect, *operand));
    }
    stack.emplace_back(std::move(list));
  }
  return stack;
}

c10::IValue LeafRunner::take(const jit::Node* node, const Effect& effect, const Operand& operand) {
  const jit::Value* value = operand.value();
  c10::IValue content = frame_[value].value;
  if (!holds_tensors(value->type())) {
    return content;
  }
  if (operand.access == Access::kCopy) {
    std::unordered_set<const c10::TensorImpl*> seen;
    for_each_tensor(content, [&](const at::Tensor& tensor) {  // A list that holds a tensor twice sends it twice.
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second) {
        recorder_.use(recorder_.rename(tensor), Use::Kind::kRead);
      }
    });
    // The operator gets new tensor objects: if it returns its input, that result is a copy on the operator's device.
    return DeepCopy([&](const at::Tensor& tensor) {
      const ValueId name = content.isTensor() ? frame_.name_to_send(value) : recorder_.rename(tensor);
      at::Tensor given = !is_plain(tensor) ? tensor : on_shapes && !tensor.is_meta() ? to_meta(tensor) : tensor.alias();
      recorder_.use(name, Use::Kind::kRead);
      recorder_.give(given, name);
      if (stores_in_argument(effect) && is_plain(given)) {
        recorder_.make(given);  // The container gets the copy, which lives on with the caller.
      }
      return given;
    })(content);
  }
  if (effect.kind == TaskKind::kCompute && !stores_in_argument(effect)) {
    for_each_tensor(content, [&](const at::Tensor& tensor) {
      if (operand.access == Access::kHost && tensor.is_meta()) {
        throw NeedsData();
      }
      recorder_.give(tensor, recorder_.value_of(tensor));
    });
    recorder_.hold(content);
  } else if (!is_held_later(node, operand)) {
    holds_.hold(content);
  }
  return content;
}

/// Whether the operand is a list that a top-level node adds to, and that a later node is sure to hold. Each top-level
/// task lists all that it holds, which for a long run of such nodes would take quadratic time.
bool LeafRunner::is_held_later(const jit::Node* node, const Operand& operand) const {
  if (!only_grows(node) || !operand.is_written() || node->owningBlock()->owningNode() != nullptr) {
    return false;
  }
  const bool passes_it_on = !node->outputs().empty() && !is_last_use(node, node->output());  // As `+=` does.
  return passes_it_on || !is_last_use(node, operand.value());
}

bool LeafRunner::is_last_use(const jit::Node* node, const jit::Value* value) const {
  const auto dead = context_.liveness.dead_after.find(node);
  return dead != context_.liveness.dead_after.end() && std::ranges::count(dead->second, value) > 0;
}

void LeafRunner::send(const jit::Value* value) {
  const c10::IValue content = frame_[value].value;
  for_each_tensor(content, [&](const at::Tensor& tensor) {
    recorder_.use(content.isTensor() ? frame_.name_to_send(value) : recorder_.rename(tensor), Use::Kind::kRead);
  });
}

}  // namespace cleave
