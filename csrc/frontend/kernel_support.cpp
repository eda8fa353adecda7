#include "frontend/kernel_support.h"

#include <algorithm>

#include "cuda/kernels.h"
#include "ir/node_kinds.h"

namespace cleave {
namespace {

std::optional<c10::OperatorHandle> handle_of(const jit::Node* node) {
  const jit::Operator* op = node->maybeOperator();
  if (op == nullptr || !op->isC10Op() || is_fused(op->schema().name())) {
    return std::nullopt;
  }
  return c10::Dispatcher::singleton().findSchema(op->schema().operator_name());
}

/// Whether the model itself has the node's results on the host, wherever it runs: they come from its `cpu()`.
bool stays_on_host(const jit::Node* node, const Effect& effect, const std::unordered_set<const jit::Value*>& on_host) {
  for (const jit::Value* input : node->inputs()) {
    if (input->type()->kind() == c10::TypeKind::DeviceObjType) {
      const std::optional<c10::IValue> device = jit::toIValue(input);
      return device && device->toDevice().is_cpu();
    }
  }
  return std::ranges::any_of(effect.operands, [&](const Operand& each) { return on_host.contains(each.value()); });
}

}  // namespace

void find_kernels(const MethodAnalysis& method, Analysis& analysis) {
  std::unordered_set<const jit::Value*> on_host;
  for (const jit::Node* node : method.effects.order) {
    const Effect& effect = method.effects.of.at(node);
    const bool is_on_host = stays_on_host(node, effect, on_host);
    if (is_on_host) {
      on_host.insert(node->outputs().begin(), node->outputs().end());
    }
    const std::optional<c10::OperatorHandle> op = effect.kind == TaskKind::kCompute ? handle_of(node) : std::nullopt;
    if (!op || effect.on_caller) {
      continue;
    }
    Task& task = analysis.graph.tasks[analysis.task_of.at(node)];
    if (cuda::is_only_for_cuda(*op)) {
      task.kernels = Kernels::kOnlyOnCuda;
    } else if (!cuda::has_kernel(*op) || (is_on_host && cuda::has_only_a_generic_kernel(*op))) {
      task.kernels = Kernels::kNotOnCuda;
    }
  }
}

}  // namespace cleave
