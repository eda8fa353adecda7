#include <ATen/ops/empty_strided.h>
#include <cleave/pass.h>

#include "api/planning.h"
#include "frontend/example_json.h"
#include "support/guard.h"
#include "transform/split/rewrite.h"
#include "transform/split/weight_cache.h"

namespace cleave {
namespace {

Inputs example_from_types(jit::Graph& graph) {
  Inputs example;
  for (const jit::Value* input : graph.inputs()) {
    const auto type = input->type()->cast<c10::TensorType>();
    const auto sizes = type ? type->sizes().concrete_sizes() : std::nullopt;
    const auto strides = type ? type->strides().concrete_sizes() : std::nullopt;
    const auto dtype = type ? type->scalarType() : std::nullopt;
    if (!sizes || !strides || !dtype) {
      fail("the graph's input %{} is not a tensor with a complete type\n  give an example with a value for each input",
           input->debugName());
    }
    const at::TensorOptions options = at::TensorOptions(*dtype).device(type->device().value_or(c10::kCPU));
    example.emplace_back(at::empty_strided(*sizes, *strides, options).zero_());
  }
  return example;
}

void check_example(jit::Graph& graph, const Inputs& example) {
  if (example.size() != graph.inputs().size()) {
    fail("the graph has {}, and the example has {}\n  give a value for each, the module included",
         count_of(graph.inputs().size(), "input"), example.size());
  }
  for (std::size_t i = 0; i < example.size(); ++i) {
    if (is_module(graph.inputs()[i]->type()) != (i == 0 && example[i].isModule())) {
      fail("the example does not match the graph's input %{}\n  a module can be the first input, and no other",
           graph.inputs()[i]->debugName());
    }
  }
}

}  // namespace

bool is_split(jit::Graph& graph) {
  const c10::ClassTypePtr self = graph.inputs().empty() ? nullptr : graph.inputs()[0]->type()->cast<c10::ClassType>();
  bool split = self && is_split(*self);
  // Freezing a module that holds a split one drops the split's marker. Constant weights on several devices reveal it.
  std::optional<c10::Device> first;
  for_each_node(graph.block(), [&, cached = cached_weight_kind()](const jit::Node* node) {
    split = split || node->kind() == cached;
    if (node->kind() == prim::Constant && is_tensor(node->output()->type()) && node->hasAttribute(c10::attr::value)) {
      if (const at::Tensor& tensor = node->t(c10::attr::value); tensor.defined() && tensor.dim() > 0) {
        first = first.value_or(tensor.device());
        split = split || first != tensor.device();
      }
    }
  });
  return split;
}

Plan split_graph(std::shared_ptr<jit::Graph>& graph, const Inputs& example, const Config& config,
                 jit::CompilationUnit& unit) {
  return guarded("split the graph", [&] {
    check_config(config);
    if (!config.cache.empty() || !config.frequency.empty()) {
      fail("the pass keeps no cache, and plans each method alone\n  remove cache and frequency, or split the module");
    }
    if (is_split(*graph)) {
      fail("the graph is already split\n  split the original instead");
    }
    const Inputs inputs = example.empty() ? example_from_types(*graph) : example;
    check_example(*graph, inputs);
    const c10::IValue self = !inputs.empty() && inputs[0].isModule() ? inputs[0] : c10::IValue();
    const AnalysisOptions options{
        .move_random_ops = config.move_random_ops, .weights_stay = true, .bounds = config.bounds};
    const std::vector<Plan::Example> outlines{{"forward", outline_example(inputs, {})}};
    const auto analyse = [&] {
      return analyze({with_argument_forms(prepare(*graph, self, "forward"), outlines)}, options);
    };
    auto [plan, analysis] = plan_analysed(analyse, {{"forward"}, {inputs}}, config);
    if (const Layout layout = layout_of(plan, analysis, /*needs_devices=*/true); !layout.stages.empty()) {
      graph = rewrite_graph(std::move(analysis), layout, unit);
    }
    return plan;
  });
}

}  // namespace cleave
