#include <algorithm>

#include "ir/values.h"
#include "transform/pipeline/execution_plan.h"

namespace cleave {

std::vector<std::vector<jit::Node*>> pieces_of(jit::Graph& stage, const std::function<bool(std::size_t)>& must_wait) {
  std::vector<std::vector<jit::Node*>> pieces(1);
  bool has_started = false;  // Work on weights alone is not worth a piece.
  bool has_work = false;
  bool is_tied = false;  // No cut follows a side effect: it may have set thread-local state.
  for (jit::Node* node : stage.nodes()) {
    if (is_literal(node)) {
      continue;
    }
    bool waits = false;
    const auto visit = [&](const jit::Node* each) {
      for (const jit::Value* input : each->inputs()) {
        waits = (input->node() == stage.param_node() && must_wait(input->offset())) || waits;
      }
    };
    visit(node);
    for (jit::Block* block : node->blocks()) {
      for_each_node(block, visit);
    }
    if (waits && has_work && !is_tied) {
      pieces.emplace_back();
      has_work = false;
    }
    pieces.back().push_back(node);
    const auto holds_tensor = [](const jit::Value* output) { return is_tensor(output->type()); };
    has_started = has_started || waits;
    has_work =
        has_work || (has_started && node->kind() != aten::to && std::ranges::any_of(node->outputs(), holds_tensor));
    is_tied = is_tied || node->hasSideEffects();
  }
  return pieces;
}

}  // namespace cleave
