#include "frontend/sizing/interpreter.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "alias/operators.h"
#include "frontend/sizing/cache.h"
#include "frontend/sizing/frame.h"
#include "frontend/sizing/liveness.h"
#include "frontend/sizing/node_runner.h"
#include "frontend/sizing/probe.h"
#include "frontend/sizing/shape_rules.h"
#include "frontend/sizing/tape.h"
#include "support/interrupt.h"
#include "support/progress.h"
#include "support/text.h"

namespace cleave {
namespace {

using jit::Stack;

/// Limits the sizing of a branch that the example does not take, where a loop may never end.
constexpr std::size_t kMostNodesInUntakenBranch = 100'000;
/// Each node that runs is recorded, so a loop that never ends would fill the host's memory.
constexpr std::size_t kMostStepsInALoop = 4'000'000;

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

/// The bytes of the storages that two or more tensors of `value` share.
Bytes shared_bytes(const c10::IValue& value) {
  std::unordered_map<const c10::StorageImpl*, int> counts;
  Bytes bytes = 0;
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    if (is_plain(tensor) && ++counts[tensor.storage().unsafeGetStorageImpl()] == 2) {
      bytes += static_cast<Bytes>(tensor.storage().nbytes());
    }
  });
  return bytes;
}

class Interpreter {
 public:
  Interpreter(const Analysis& analysis, const MethodAnalysis& method, c10::Device caller, RunMode mode, Model& sized,
              const OperatorHook& hook)
      : hook_(hook),
        analysis_(analysis),
        method_(method),
        graph_(sized.graph),
        signatures_(sized.signatures),
        on_shapes_(mode == RunMode::kShapes),
        on_caller_(at::empty({0}, caller)),
        liveness_(find_liveness(method)),
        recorder_(sized.graph),
        tape_(recorder_),
        cache_(analysis.options, method, sized.graph, recorder_),
        frame_(analysis, method, mode == RunMode::kData, recorder_) {}

  std::set<TaskId> run(const Inputs& inputs) && {
    jit::Graph& code = *method_.program.graph;
    StorageMover mover([&](const at::Tensor& bytes) {
      return on_shapes_ ? to_meta(bytes) : bytes.to(at::kCPU, at::kByte, /*non_blocking=*/false, /*copy=*/true);
    });
    DeepCopy copy([&](const at::Tensor& tensor) {
      at::Tensor own = is_plain(tensor) ? mover(tensor) : tensor.detach().clone();
      return own.set_requires_grad(method_.effects.takes_gradients && tensor.requires_grad());
    });
    Stack held;  // The caller keeps its arguments alive throughout, other than a cache that it donates.
    run_top_level(method_.entry, [&] {
      recorder_.begin(method_.entry);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (!method_.program.attributes.contains(code.inputs()[i])) {
          recorder_.make(held.emplace_back(copy(inputs[i])));
          frame_.bind(code.inputs()[i], held.back(), false);
          if (cache_.note_argument(i, held.back()) && analysis_.options.donate) {
            held.pop_back();
          }
        }
      }
    });
    Progress progress("sizing", std::ssize(method_.effects.order));
    for (jit::Node* node : code.nodes()) {
      if (method_.effects.of.contains(node)) {
        const TaskId task = analysis_.task_of.at(node);
        run_top_level(task, [&] { run_node(node); });
        progress.advance(static_cast<std::int64_t>(index(graph_.tasks[task].end) - index(task)));
      }
    }
    run_top_level(method_.exit, [&] {
      recorder_.begin(method_.exit);
      for (const jit::Value* output : code.outputs()) {
        send_result(output);
      }
      tape_.hold_saved();
      for (const c10::IValue& input : held) {
        recorder_.hold(input);
      }
      if (!code.inputs().empty() && method_.program.attributes.contains(code.inputs()[0])) {
        recorder_.retain(frame_[code.inputs()[0]].value);
      }
    });
    add_lasting_gradients();
    if (!method_.program.cache.empty()) {
      cache_.finish();
    }
    return std::move(bounded_);
  }

 private:
  /// Sends the caller a result, without the fields that are a cache.
  void send_result(const jit::Value* output) {
    c10::IValue& result = frame_[output].value;
    if (!method_.program.cache.empty()) {
      std::vector<c10::IValue> fields = items_of(result).vec();
      for (std::size_t at = 0; at < fields.size(); ++at) {
        fields[at] = cache_.note_result(at, fields[at]) ? c10::IValue() : fields[at];
      }
      result = c10::ivalue::Tuple::create(std::move(fields));
    }
    send(output);
    recorder_.step().workspace += method_.effects.results_share ? shared_bytes(result) : 0;
  }

  /// What `backward` leaves in the weights' `grad` is there throughout the next call.
  void add_lasting_gradients() {
    const Bytes lasting = tape_.left_over();
    for (std::size_t at = graph_.tasks[method_.entry].first_step; lasting > 0 && at < graph_.steps.size(); ++at) {
      graph_.steps[at].workspace += lasting;
    }
  }

  void run_top_level(TaskId task, const std::function<void()>& body) {
    graph_.tasks[task].first_step = graph_.steps.size();
    current_ = task;
    try {
      body();
    } catch (const std::exception& error) {
      throw RunFailure(current_, root_cause(error.what()));
    }
    graph_.tasks[task].last_step = graph_.steps.size();
  }

  void run_node(jit::Node* node) {
    check_interrupt();
    const Effect& effect = method_.effects.of.at(node);
    current_ = analysis_.task_of.at(node);
    if (recorder_.untaken() && ++untaken_nodes_ > kMostNodesInUntakenBranch) {
      throw NeedsData();
    }
    if (effect.kind == TaskKind::kRegion) {
      run_region(node);
    } else {
      run_leaf(node, effect);
    }
    if (const auto dead = liveness_.dead_after.find(node); dead != liveness_.dead_after.end()) {
      for (const jit::Value* value : dead->second) {
        frame_.drop(value);
      }
    }
  }

  /// Runs a block, and returns its outputs.
  std::vector<Frame::Binding> run_block(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      if (method_.effects.of.contains(node)) {
        run_node(node);
      }
    }
    recorder_.begin(analysis_.task_of.at(block->owningNode()));
    std::vector<Frame::Binding> outputs;
    for (const jit::Value* output : block->outputs()) {
      recorder_.hold(outputs.emplace_back(frame_[output]).value);
    }
    for (const jit::Value* output : block->outputs()) {
      if (output->node()->owningBlock() == block) {
        frame_.drop(output);
      }
    }
    return outputs;
  }

  void run_region(jit::Node* node) {
    const Liveness::Region& region = liveness_.regions.at(node);
    for (const auto& [value, user] : region.sent_ahead) {
      recorder_.begin(analysis_.task_of.at(user));
      send(value);
    }
    std::vector<ValueId> lingering;
    const auto note_copies = [&] {
      for (const jit::Value* value : region.free) {
        if (region.copied.contains(value) && frame_[value].sent != kNone<ValueId>) {
          lingering.push_back(frame_[value].sent);
        }
      }
    };
    note_copies();  // A write inside the region makes new copies, but frees none of these.
    std::vector<Frame::Binding> outputs = node->kind() == prim::If ? run_branches(node, region) : run_loop(node);
    note_copies();

    recorder_.begin(analysis_.task_of.at(node));
    for (const ValueId copy : lingering) {
      recorder_.use(copy, Use::Kind::kLinger);
    }
    for (const jit::Value* value : region.free) {
      if (holds_tensors(value->type())) {
        recorder_.hold(frame_[value].value);
      }
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      frame_.bind(node->output(i), std::move(outputs[i].value), outputs[i].bounded);
    }
  }

  std::vector<Frame::Binding> run_branches(jit::Node* node, const Liveness::Region& region) {
    const bool condition = frame_[node->input()].value.toBool();
    jit::Block* other = node->blocks()[condition ? 1 : 0];
    if (!hook_ && liveness_.computing.contains(other) && !method_.effects.constants.dormant.contains(other)) {
      try_untaken(other, region);
    }
    return run_block(node->blocks()[condition ? 0 : 1]);
  }

  /// Sizes a branch that the example does not take, on shapes alone, up to the first node that fails.
  void try_untaken(jit::Block* block, const Liveness::Region& region) {
    Frame::Bindings saved = frame_.swap_for_shapes(region.free);
    const bool was_on_shapes = std::exchange(on_shapes_, true);
    const bool was_untaken = recorder_.untaken();
    const at::AutoGradMode grad_mode(at::GradMode::is_enabled());
    const std::size_t open_blocks = outer_grad_modes_.size();
    if (!was_untaken) {
      untaken_nodes_ = 0;
    }
    recorder_.set_untaken(true);
    try {
      run_block(block);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the branch is not for inputs like these.
    }
    recorder_.set_untaken(was_untaken);
    on_shapes_ = was_on_shapes;
    outer_grad_modes_.resize(open_blocks);
    frame_.restore(std::move(saved));
  }

  std::vector<Frame::Binding> run_loop(jit::Node* node) {
    jit::Block* body = node->blocks()[0];
    const Frame::Binding trips = frame_[node->input(0)];
    std::vector<Frame::Binding> state;  // The condition, then the carried values.
    for (const jit::Value* input : node->inputs().slice(1)) {
      state.push_back(frame_[input]);
    }
    const std::size_t first_step = graph_.steps.size();
    for (std::int64_t trip = 0;; ++trip) {
      check_interrupt();
      current_ = analysis_.task_of.at(node);
      TORCH_CHECK(graph_.steps.size() - first_step < kMostStepsInALoop, "the loop has run ", kMostStepsInALoop,
                  " nodes, and may never end");
      if (trips.bounded || state[0].bounded || (recorder_.untaken() && ++untaken_nodes_ > kMostNodesInUntakenBranch)) {
        throw NeedsData();
      }
      if (trip >= trips.value.toInt() || !state[0].value.toBool()) {
        break;
      }
      frame_.bind(body->inputs()[0], trip, false);
      for (std::size_t i = 1; i < state.size(); ++i) {
        frame_.bind(body->inputs()[i], std::move(state[i].value), state[i].bounded);
      }
      state = run_block(body);
    }
    state.erase(state.begin());
    return state;
  }

  void run_leaf(jit::Node* node, const Effect& effect) {
    recorder_.begin(current_);
    Stack stack = gather(node, effect);
    bool bounded =
        std::ranges::any_of(effect.operands, [&](const Operand& each) { return frame_[each.value()].bounded; });
    if (switches_grad_mode(node) || takes_gradient(node)) {
      frame_.outdate_all_copies();
      follow_with_block(node);
    }
    if (effect.kind == TaskKind::kCompute && !stores_in_argument(effect)) {
      bounded = compute(node, effect, stack) || bounded;
    } else {
      if (asks_for_device(node) && !method_.effects.host_tensors.contains(node->input())) {
        stack = {on_caller_};
      }
      runner_.run(node, stack);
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

  /// Imitates `with no_grad`. No `with` object's own methods are run, as they could do anything.
  void follow_with_block(const jit::Node* node) {
    if (node->kind() == prim::Enter) {
      outer_grad_modes_.push_back(at::GradMode::is_enabled());
      at::GradMode::set_enabled(false);
    } else if (node->kind() == prim::Exit) {
      at::GradMode::set_enabled(outer_grad_modes_.back());
      outer_grad_modes_.pop_back();
    }
  }

  /// Whether a node stores into a container of the caller's. It counts as an operator only for the transfer it needs.
  static bool stores_in_argument(const Effect& effect) {
    return effect.on_caller && std::ranges::any_of(effect.operands, [](const Operand& operand) {
             return operand.is_written() && operand.access == Access::kAsItIs;
           });
  }

  /// Runs an operator, and records its results, workspace and flops. Returns whether a size is only an upper bound.
  bool compute(jit::Node* node, const Effect& effect, Stack& stack) {
    for (const std::size_t input : device_inputs(node, effect)) {
      stack[input] = c10::Device(on_shapes_ ? c10::kMeta : c10::kCPU);
    }
    std::unordered_set<std::size_t> scalars;  // A traced model's numbers, which are no tensors to its user.
    for (const Operand& operand : effect.operands) {
      if (operand.holder == node && method_.effects.host_scalars.contains(operand.value())) {
        scalars.insert(operand.offset);
      }
    }
    std::vector<TensorInfo> inputs = tensors_in(stack, scalars);
    const Bytes left_over = tape_.left_over();
    if (takes_gradient(node) && on_shapes_) {  // In a branch that the example does not take.
      tape_.note_backward(nullptr, left_over);
      throw NeedsData();
    }
    if (effect.follows_base) {
      const jit::Value* base = std::ranges::find_if(effect.operands, &Operand::viewed)->value();
      for_each_tensor(frame_[base].value, [&](const at::Tensor& tensor) { recorder_.run_beside(tensor); });
    }
    const bool with_autograd = method_.effects.takes_gradients && !on_shapes_;
    const bool may_copy = (node->kind() == aten::view || node->kind() == aten::view_as) &&
                          effect.operands[0].access == Access::kCopy && is_expanded(stack[0].toTensor());
    const Stack arguments = with_autograd ? stack : Stack();
    Observation seen;
    if (hook_ && !on_shapes_) {
      hook_(current_, node, effect, stack);
    } else {
      seen = observe([&] { runner_.run(node, stack); }, with_autograd);
    }
    if (may_copy) {  // If the input comes from another device, the stage reshapes it.
      stack[0] = stack[0].toTensor().clone();
    }
    signatures_[current_].emplace(std::move(inputs), tensors_in(stack));
    Bytes fresh = 0;
    for (const c10::IValue& result : stack) {
      fresh += recorder_.make(result);
    }
    // The executor turns `addmm` into `mm` and `add`.
    const Bytes intermediate = node->kind() == aten::addmm ? fresh : 0;
    recorder_.step().workspace = std::max<Bytes>(seen.most_allocated - fresh, 0) + intermediate + left_over;
    recorder_.step().flops = seen.flops;
    if (takes_gradient(node)) {
      tape_.note_backward(&seen, left_over);
    } else if (with_autograd) {
      tape_.note_operator(arguments, stack, seen, fresh);
    }
    if (seen.upper_bound && !recorder_.untaken()) {
      bounded_.insert(current_);
    }
    return seen.upper_bound;
  }

  /// The node's arguments, with a use recorded for each tensor in them.
  Stack gather(jit::Node* node, const Effect& effect) {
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

  c10::IValue take(const jit::Node* node, const Effect& effect, const Operand& operand) {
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
        at::Tensor given = !is_plain(tensor)                 ? tensor
                           : on_shapes_ && !tensor.is_meta() ? to_meta(tensor)
                                                             : tensor.alias();
        recorder_.use(name, Use::Kind::kRead);
        recorder_.give(given, name);
        if (stores_in_argument(effect) && is_plain(given)) {
          recorder_.make(given);  // The container gets the copy, which lives on with the caller.
        }
        return given;
      })(content);
    }
    if (effect.kind == TaskKind::kCompute) {
      for_each_tensor(content, [&](const at::Tensor& tensor) {
        if (operand.access == Access::kHost && tensor.is_meta()) {
          throw NeedsData();
        }
        recorder_.give(tensor, recorder_.value_of(tensor));
      });
    }
    // Listing a long list's contents at each append, or at each trip of a loop, would take quadratic time. A later
    // use, or the end of the region, holds them anyway.
    const bool held_later =
        !content.isTensor() && effect.kind == TaskKind::kHost && !is_last_use(node, value) &&
        (node->kind() == aten::append || (!operand.is_written() && node->owningBlock()->owningNode() != nullptr));
    if (!held_later) {
      recorder_.hold(content);
    }
    return content;
  }

  bool is_last_use(const jit::Node* node, const jit::Value* value) const {
    const auto dead = liveness_.dead_after.find(node);
    return dead != liveness_.dead_after.end() && std::ranges::count(dead->second, value) > 0;
  }

  /// Records that the present step needs all of a value's tensors on its device.
  void send(const jit::Value* value) {
    const c10::IValue content = frame_[value].value;
    for_each_tensor(content, [&](const at::Tensor& tensor) {
      recorder_.use(content.isTensor() ? frame_.name_to_send(value) : recorder_.rename(tensor), Use::Kind::kRead);
    });
  }

  const OperatorHook& hook_;
  const Analysis& analysis_;
  const MethodAnalysis& method_;
  TaskGraph& graph_;
  IdVector<TaskId, std::set<Signature>>& signatures_;
  bool on_shapes_;
  at::Tensor on_caller_;
  Liveness liveness_;
  Recorder recorder_;
  Tape tape_;
  CacheRecorder cache_;
  std::vector<bool> outer_grad_modes_;  ///< One for each open `with no_grad` block.
  Frame frame_;
  NodeRunner runner_;
  TaskId current_{};
  std::size_t untaken_nodes_ = 0;
  std::set<TaskId> bounded_;
};

}  // namespace

std::set<TaskId> record_run(const Analysis& analysis, const MethodAnalysis& method, const Inputs& inputs,
                            c10::Device caller, RunMode mode, Model& sized, const OperatorHook& hook) {
  const c10::InferenceMode inference(c10::InferenceMode::is_enabled() && !method.effects.takes_gradients);
  const at::AutoGradMode grad_mode(method.effects.takes_gradients);
  return Interpreter(analysis, method, caller, mode, sized, hook).run(inputs);
}

}  // namespace cleave
