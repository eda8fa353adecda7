#include "transform/stream/fetches.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/frontend/schema_matching.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "ir/builder.h"
#include "ir/passes.h"
#include "transform/stream/copier.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

constexpr std::string_view kFetchModule = "__torch__.cleave";
constexpr const char* kFetchName = "fetch";

c10::Symbol fetch_mark() {
  return c10::Symbol::attr(kFetchName);
}

c10::Symbol start_fetch_kind() {
  return c10::Symbol::fromQualString("cleave::_start_fetch");
}

c10::Symbol finish_fetch_kind() {
  return c10::Symbol::fromQualString("cleave::_finish_fetch");
}

void start_fetch(jit::Stack& stack) {
  const c10::Device device = jit::pop(stack).toDevice();
  stack.back() = c10::IValue::make_capsule(c10::make_intrusive<PendingFetch>(stack.back().toTensor(), device));
}

void finish_fetch(jit::Stack& stack) {
  stack.back() = c10::static_intrusive_pointer_cast<PendingFetch>(stack.back().toCapsule())->finish();
}

/// The first node of a value's block that uses it, itself or in a block of its own.
jit::Node* first_user_of(jit::Value* value) {
  const jit::Block* const block = value->node()->owningBlock();
  jit::Node* first = value->node()->owningBlock()->return_node();
  for (const jit::Use& use : value->uses()) {
    jit::Node* const user = use.user == block->return_node() ? use.user : ancestor_in(use.user, block);
    first = user->isBefore(first) ? user : first;
  }
  return first;
}

}  // namespace

jit::Function& define_fetch(jit::CompilationUnit& unit) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::Value* const weight = graph->addInput("weight")->setType(c10::TensorType::get());
  jit::Value* const copy = emit_move(weight, graph->addInput("device")->setType(c10::DeviceObjType::get()));
  // Even without gradients, `matmul` picks its kernel by whether a weight requires them.
  jit::Node* const branch = graph->insertNode(
      graph->create(prim::If, {graph->insert(aten::ne, {graph->insert(prim::requires_grad, {weight}),
                                                        graph->insert(prim::requires_grad, {copy})})}));
  {
    const jit::WithInsertPoint guard(branch->addBlock());
    branch->blocks()[0]->registerOutput(graph->insert(c10::Symbol::aten("requires_grad_"), {copy}));
  }
  branch->addBlock()->registerOutput(copy);
  graph->registerOutput(branch->output()->setType(c10::TensorType::get()));
  return *define_function(unit, c10::QualifiedName(std::string(kFetchModule) + "." + kFetchName), graph,
                          /*may_mangle=*/true);
}

jit::Value* emit_fetch_call(jit::Function& fetch, jit::Value* weight, jit::Value* device) {
  return weight->owningGraph()->insertFunctionCall(&fetch, {{weight, device}, {c10::TensorType::get()}, {}, {}});
}

jit::Value* emit_inlined_fetch(jit::Value* weight, jit::Value* device) {
  return emit_move(weight, device)->node()->i_(fetch_mark(), 1)->output();
}

std::shared_ptr<jit::Graph> inline_stages(jit::Graph& graph) {
  const auto keep_fetch = [](const jit::Function& callee, const std::vector<jit::Value*>& arguments) -> jit::Value* {
    const bool is_fetch = callee.name() == kFetchName && callee.qualname().prefix().starts_with(kFetchModule);
    return is_fetch ? emit_inlined_fetch(arguments[0], arguments[1]) : nullptr;
  };
  std::shared_ptr<jit::Graph> inlined = inline_calls(graph, {}, keep_fetch).graph;
  bypass_tuples(*inlined);
  return inlined;
}

bool overlap_fetches(jit::Graph& graph) {
  // Conservative, so that no pass moves, merges or folds them.
  static const jit::RegisterOperators registered(
      {jit::Operator("cleave::_start_fetch(Tensor weight, Device device) -> Capsule", start_fetch,
                     c10::AliasAnalysisKind::CONSERVATIVE),
       jit::Operator("cleave::_finish_fetch(Capsule fetch) -> Tensor", finish_fetch,
                     c10::AliasAnalysisKind::CONSERVATIVE)});
  bool has_any = false;
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() != aten::to || !node->hasAttribute(fetch_mark())) {
      continue;
    }
    jit::Node* const start = graph.create(start_fetch_kind(), {node->input(0), node->input(1)})->insertBefore(node);
    jit::Node* const finish = graph.create(finish_fetch_kind(), {start->output()->setType(c10::CapsuleType::get())});
    finish->insertBefore(first_user_of(node->output()));
    node->output()->replaceAllUsesWith(finish->output()->setType(c10::TensorType::get()));
    node->destroy();
    has_any = true;
  }
  return has_any;
}

bool starts_or_finishes_a_fetch(const jit::Node* node) {
  return node->kind() == start_fetch_kind() || node->kind() == finish_fetch_kind();
}

void run_fetches_ahead(const jit::Module& split) {
  if (!split.hasattr(kInFileAttribute)) {
    return;
  }
  for (jit::Function* method : split.type()->methods()) {
    jit::GraphFunction& function = jit::toGraphFunction(*method);
    if (const std::shared_ptr<jit::Graph> graph = inline_stages(*function.graph()); overlap_fetches(*graph)) {
      jit::GraphExecutor executor(graph, function.name());
      const jit::GraphOptimizerEnabledGuard unused(false);  // The executor that is replaced need not be optimised.
      function.get_executor() = std::move(executor);
      function.clear_optimized_graphs();
    }
  }
}

}  // namespace cleave
