#include "transform/split/anchors.h"

#include "ir/builder.h"

namespace cleave {

DeviceAnchors::DeviceAnchors(const Analysis& analysis, const MethodAnalysis& method,
                             std::function<jit::Value*(DeviceId)> emit_anchor)
    : emit_anchor_(std::move(emit_anchor)), prologue_end_(method.program.graph->create(prim::Uninitialized, 0)) {
  jit::Graph& graph = *method.program.graph;
  jit::Node* body = graph.return_node();
  while (body != graph.nodes().front() && (analysis.task_of.contains(body->prev()) || is_argument_list(body->prev()))) {
    body = body->prev();
  }
  const jit::WithInsertPoint guard(prologue_end_->insertBefore(body));
  std::vector<jit::Value*> from_caller = graph.inputs().vec();
  for (const CacheArgument& cache : method.program.cache) {
    std::erase(from_caller, graph.inputs()[cache.input]);
  }
  by_device_[kNone<DeviceId>] = emit_first_tensor(
      from_caller, [&] { return graph.insertNode(graph.createNumToTensor(graph.insertConstant(0)))->output(); });
}

jit::Value* DeviceAnchors::anchor(DeviceId device) {
  jit::Value*& anchor = by_device_[device];
  if (anchor == nullptr) {
    const jit::WithInsertPoint guard(prologue_end_);
    anchor = emit_anchor_(device);
  }
  return anchor;
}

jit::Value* DeviceAnchors::anchor_of(const jit::Value* weight) {
  const auto found = weights_.find(weight);
  return found == weights_.end() ? nullptr : anchor(found->second);
}

}  // namespace cleave
