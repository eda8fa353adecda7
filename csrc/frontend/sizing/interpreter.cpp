#include "frontend/sizing/interpreter.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <span>

#include "frontend/sizing/cache.h"
#include "frontend/sizing/leaf_runner.h"
#include "frontend/sizing/shape_rules.h"
#include "frontend/sizing/state_watch.h"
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
/// These limit the runs that the example itself does not call for.
constexpr std::size_t kMostStepsInAnExtraRun = 200'000;
constexpr double kMostStepsInLaterCalls = 50'000;
constexpr double kFlopsLikeAStep = 2e6;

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

/// Follows the control flow of one call.
class Interpreter {
 public:
  explicit Interpreter(const RunContext& context)
      : context_(context),
        analysis_(context.analysis),
        method_(context.method),
        graph_(context.sized.graph),
        liveness_(context.liveness),
        recorder_(context.recorder),
        frame_(context.frame),
        tape_(recorder_),
        cache_(analysis_.options, method_, graph_, recorder_),
        holds_(recorder_),
        leaves_(context, tape_, holds_) {}

  void run(const Inputs& inputs) && {
    jit::Graph& code = *method_.program.graph;
    Stack held;
    run_top_level(method_.entry, [&] { held = enter(inputs); });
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
  }

 private:
  /// Binds copies of the arguments. Returns what the caller keeps alive throughout: all of them, other than a cache
  /// that it donates, and each tensor in them, even if the method takes that out of its list.
  Stack enter(const Inputs& inputs) {
    StorageMover mover([&](const at::Tensor& bytes) {
      return leaves_.on_shapes ? to_meta(bytes) : bytes.to(at::kCPU, at::kByte, /*non_blocking=*/false, /*copy=*/true);
    });
    DeepCopy copy([&](const at::Tensor& tensor) {
      at::Tensor own = is_plain(tensor) ? mover(tensor) : tensor.detach().clone();
      return own.set_requires_grad(method_.effects.takes_gradients && tensor.requires_grad());
    });
    Stack held;
    recorder_.begin(method_.entry);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const jit::Value* input = method_.program.graph->inputs()[i];
      if (method_.program.attributes.contains(input)) {
        continue;
      }
      const c10::IValue argument = copy(inputs[i]);
      recorder_.make(argument);
      frame_.bind(input, argument, false);
      if (cache_.note_argument(i, argument) && analysis_.options.donate) {
        continue;
      }
      held.push_back(argument);
      if (!argument.isTensor()) {
        for_each_tensor(argument, [&](const at::Tensor& tensor) { held.emplace_back(tensor); });
      }
    }
    return held;
  }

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
    leaves_.send(output);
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
      holds_.release_all();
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
      leaves_.run(node, effect);
    }
    if (const auto dead = liveness_.dead_after.find(node); dead != liveness_.dead_after.end()) {
      for (const jit::Value* value : dead->second) {
        frame_.drop(value);
      }
    }
    holds_.release_dropped();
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
      holds_.hold(outputs.emplace_back(frame_[output]).value);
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
      leaves_.send(value);
    }
    std::vector<ValueId> lingering;
    const auto note_copies = [&](bool of_weights_too) {
      for (const jit::Value* value : region.free) {
        if (region.copied.contains(value) && frame_[value].sent != kNone<ValueId> &&
            (of_weights_too || !graph_.values[frame_[value].sent].is_attribute)) {
          lingering.push_back(frame_[value].sent);
        }
      }
    };
    note_copies(true);  // A write inside the region makes new copies, but frees none of these.
    std::vector<Frame::Binding> outputs = node->kind() == prim::If ? run_branches(node, region) : run_loop(node);
    note_copies(node->kind() != prim::If);  // A weight that a branch is the first to read is copied inside it.

    recorder_.begin(analysis_.task_of.at(node));
    for (const ValueId copy : lingering) {
      recorder_.use(copy, Use::Kind::kLinger);
    }
    for (const jit::Value* value : region.free) {
      if (holds_tensors(value->type())) {
        holds_.hold(frame_[value].value);
      }
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      frame_.bind(node->output(i), std::move(outputs[i].value), outputs[i].bounded);
    }
  }

  std::vector<Frame::Binding> run_branches(jit::Node* node, const Liveness::Region& region) {
    const bool condition = frame_[node->input()].value.toBool();
    context_.summary.counts_steer |= frame_[node->input()].bounded;
    jit::Block* other = node->blocks()[condition ? 1 : 0];
    if (!context_.options.hook && liveness_.computing.contains(other) &&
        !method_.effects.constants.dormant.contains(other) && !method_.program.unplanned.contains(other)) {
      try_untaken(other, region);
    }
    return run_block(node->blocks()[condition ? 0 : 1]);
  }

  /// Sizes a branch that the example does not take, on shapes alone, up to the first node that fails.
  void try_untaken(jit::Block* block, const Liveness::Region& region) {
    Frame::Bindings saved = frame_.swap_for_shapes(region.free, liveness_.at_risk.at(block));
    const std::size_t edits = leaves_.edit_count();
    const bool was_on_shapes = std::exchange(leaves_.on_shapes, true);
    const bool was_untaken = recorder_.untaken();
    const at::AutoGradMode grad_mode(at::GradMode::is_enabled());
    const std::size_t open_blocks = leaves_.outer_grad_modes.size();
    const Tape::Checkpoint checkpoint = tape_.checkpoint();
    if (!was_untaken) {
      untaken_nodes_ = 0;
    }
    recorder_.set_untaken(true);
    try {
      run_block(block);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the branch is not for inputs like these.
    }
    leaves_.undo_edits(edits);
    recorder_.set_untaken(was_untaken);
    leaves_.on_shapes = was_on_shapes;
    leaves_.outer_grad_modes.resize(open_blocks);
    tape_.restore(checkpoint);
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
    const std::size_t most_steps =
        context_.options.mode == RunMode::kFullCounts ? kMostStepsInAnExtraRun : kMostStepsInALoop;
    for (std::int64_t trip = 0;; ++trip) {
      check_interrupt();
      current_ = analysis_.task_of.at(node);
      TORCH_CHECK(graph_.steps.size() - first_step < most_steps, "the loop has run ", most_steps,
                  " nodes, and may never end");
      const bool depends_on_a_count = (trips.bounded || state[0].bounded) && leaves_.on_shapes;
      if (depends_on_a_count || (recorder_.untaken() && ++untaken_nodes_ > kMostNodesInUntakenBranch)) {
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

  const RunContext& context_;
  const Analysis& analysis_;
  const MethodAnalysis& method_;
  TaskGraph& graph_;
  const Liveness& liveness_;
  Recorder& recorder_;
  Frame& frame_;
  Tape tape_;
  CacheRecorder cache_;
  ContainerHolds holds_;
  LeafRunner leaves_;
  TaskId current_{};
  std::size_t untaken_nodes_ = 0;
};

}  // namespace

RunSummary record_run(const Analysis& analysis, const MethodAnalysis& method, const Inputs& inputs, c10::Device caller,
                      const RunOptions& options, Model& sized) {
  const c10::InferenceMode inference(false);
  const Liveness liveness = find_liveness(method);
  Recorder recorder(sized.graph);
  Frame frame(analysis, method, options, recorder);
  RunSummary summary;
  const RunContext context{
      analysis, method, options, liveness, sized, recorder, frame, summary, at::empty({0}, caller)};
  const std::size_t first_step = sized.graph.steps.size();

  const StateWatch state(method, frame);
  std::unordered_set<std::string> forms{state.form()};
  Bytes most_bytes = 0;
  double effort = 0;
  while (true) {
    const ValueId first_value = sized.graph.values.next_id();
    try {
      const at::AutoGradMode grad_mode(method.effects.takes_gradients);
      Interpreter(context).run(inputs);
    } catch (const RunFailure&) {
      if (summary.calls == 0) {
        throw;
      }
      summary.is_steady = true;  // The method takes no more calls, as when a buffer is full.
      return summary;
    }
    ++summary.calls;
    Bytes bytes = 0;
    for (const Step& step : std::span(sized.graph.steps).subspan(first_step)) {
      bytes += step.workspace;
      for (const ValueId value : step.makes) {
        bytes += sized.graph.values[value].storage;
      }
      effort += 1 + (options.mode == RunMode::kShapes ? 0 : step.flops / kFlopsLikeAStep);
    }
    if (bytes > std::exchange(most_bytes, std::max(most_bytes, bytes))) {
      summary.largest_call = summary.calls;
    }
    summary.is_steady = !forms.insert(state.form()).second;
    if (summary.is_steady || summary.calls >= options.most_calls ||
        (summary.calls > 2 && effort > kMostStepsInLaterCalls)) {
      return summary;
    }
    recorder.start_over(first_step, first_value, state.module());
  }
}

}  // namespace cleave
