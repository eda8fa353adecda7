#include <ATen/ops/empty.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include "ir/insertions.h"
#include "transform/split/executor.h"
#include "transform/split/rewrite.h"
#include "transform/split/stages.h"
#include "transform/split/transfers.h"
#include "transform/split/weight_cache.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

/// The pass runs a graph without inlining its calls, so each function is a piece with an executor of its own.
void keep_results_fresh(jit::Graph& graph) {
  for (const jit::Node* node : all_nodes(graph)) {
    if (node->kind() == prim::CallFunction) {
      jit::GraphFunction& callee =
          jit::toGraphFunction(*node->input(0)->type()->expectRef<c10::FunctionType>().function());
      if (may_fold_into_results(*inline_stages(*callee.graph()))) {
        callee._set_initial_executor_execution_mode(jit::SIMPLE);
      }
    }
  }
}

}  // namespace

std::shared_ptr<jit::Graph> rewrite_graph(Analysis analysis, const Layout& layout, jit::CompilationUnit& unit) {
  const Analysis consumed = std::move(analysis);
  const MethodAnalysis& method = consumed.methods.front();
  jit::Graph& graph = *method.program.graph;
  reorder(consumed, method, layout.placement.order);
  DeviceAnchors anchors(consumed, method, [&](DeviceId device) {
    return emit_cached_weight(graph.insertConstant(at::empty({0})), layout.devices[device]);
  });

  std::vector<std::pair<jit::Value*, DeviceId>> weights;
  for (const CopyRules::Source& source : method.copies.sources) {
    DeviceId device = kNone<DeviceId>;
    for_each_tensor(source.value, [&](const at::Tensor& tensor) {
      if (is_plain(tensor)) {
        const DeviceId home = layout.placement.home[consumed.weight_of.at(tensor.storage().unsafeGetStorageImpl())];
        if (home != kNone<DeviceId>) {
          device = home;
        }
      }
    });
    if (source.copyable != nullptr && device != kNone<DeviceId>) {
      anchors.settle(source.copyable, device);
      weights.emplace_back(source.copyable, device);
    }
  }
  Moves moves{layout.placement.device, layout.placement.early, layout.placement.fetches, layout.placement.refetch, {},
              emit_inlined_fetch};
  if (!layout.placement.offloaded.empty()) {
    moves.is_offloaded = [&](const c10::IValue& value) {
      return holds_any(value, consumed, layout.placement.offloaded);
    };
  }
  const Trailers trailers = insert_transfers(consumed, method, moves, anchors);
  Insertions insertions;
  for (const auto& [weight, device] : weights) {
    const jit::WithInsertPoint guard(insertions.before(anchors.prologue_end()));
    jit::Value* copy = emit_cached_weight(weight, layout.devices[device]);
    weight->replaceAllUsesAfterNodeWith(copy->node(), copy);
  }
  insertions.finish();
  overlap_fetches(graph);

  outline_stages(consumed, method, layout.stages, anchors.prologue_end(), trailers, unit);
  jit::EliminateDeadCode(graph.block());  // Without an AliasDb, as for a module.
  keep_results_fresh(graph);
  graph.lint();
  return method.program.graph;
}

}  // namespace cleave
