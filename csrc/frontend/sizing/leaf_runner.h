#pragma once

#include "frontend/sizing/container_holds.h"
#include "frontend/sizing/frame.h"
#include "frontend/sizing/liveness.h"
#include "frontend/sizing/node_runner.h"
#include "frontend/sizing/run.h"
#include "frontend/sizing/tape.h"
#include "graph/model.h"

namespace cleave {

/// What all the calls of one run share.
struct RunContext {
  const Analysis& analysis;
  const MethodAnalysis& method;
  const RunOptions& options;
  const Liveness& liveness;
  Model& sized;
  Recorder& recorder;
  Frame& frame;
  RunSummary& summary;
  at::Tensor on_caller;  ///< Any tensor on the caller's device.
};

/// Runs the nodes of one call that have no blocks, and records what each reads, makes and needs.
class LeafRunner {
 public:
  LeafRunner(const RunContext& context, Tape& tape, ContainerHolds& holds)
      : on_shapes(context.options.mode == RunMode::kShapes),
        context_(context),
        method_(context.method),
        recorder_(context.recorder),
        frame_(context.frame),
        tape_(tape),
        holds_(holds) {}

  void run(jit::Node* node, const Effect& effect);

  /// Records that the present step needs all of a value's tensors on its device.
  void send(const jit::Value* value);

  /// How many edits of containers the untaken branches under way have made.
  [[nodiscard]] std::size_t edit_count() const { return edits_.size(); }
  /// Undoes all those edits but the first `kept`.
  void undo_edits(std::size_t kept);

  bool on_shapes;                      ///< Operators get meta tensors.
  std::vector<bool> outer_grad_modes;  ///< One for each open `with no_grad` block.

 private:
  void follow_with_block(const jit::Node* node);
  void run_on_host(jit::Node* node, const Effect& effect, jit::Stack& stack);
  bool compute(jit::Node* node, const Effect& effect, jit::Stack& stack);
  Observation run_observed(jit::Node* node, const Effect& effect, jit::Stack& stack);
  bool is_too_large_to_run(jit::Node* node, const Effect& effect);
  jit::Stack gather(jit::Node* node, const Effect& effect);
  c10::IValue take(const jit::Node* node, const Effect& effect, const Operand& operand);
  [[nodiscard]] bool is_held_later(const jit::Node* node, const Operand& operand) const;
  [[nodiscard]] bool is_last_use(const jit::Node* node, const jit::Value* value) const;

  const RunContext& context_;
  const MethodAnalysis& method_;
  Recorder& recorder_;
  Frame& frame_;
  Tape& tape_;
  ContainerHolds& holds_;
  std::vector<ContainerEdit> edits_;
  NodeRunner runner_;
};

}  // namespace cleave
