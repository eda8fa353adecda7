#include "frontend/sizing.h"

#include "alias/operators.h"
#include "frontend/binding.h"
#include "frontend/sizing/cache.h"
#include "frontend/sizing/interpreter.h"
#include "graph/devices.h"
#include "support/fail.h"

namespace cleave {

void fail_on_example(const Analysis& analysis, const MethodAnalysis& method, const Inputs& example,
                     const RunFailure& failure) {
  fail("{} fails on the example {}\n  at {}: {}\n  give inputs with shapes and dtypes that the model takes",
       method.program.method, describe_arguments(example), analysis.graph.tasks[failure.task].name, failure.what());
}

Model size_values(const Analysis& analysis, const std::vector<Inputs>& examples) {
  const c10::Device caller = caller_device(examples);
  Model result{analysis.graph, {"shapes", {}}, IdVector<TaskId, std::set<Signature>>(analysis.graph.tasks.size())};
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const MethodAnalysis& method = analysis.methods[i];
    const std::size_t steps = result.graph.steps.size();
    try {
      for (const jit::Node* node : method.effects.order) {
        if (takes_gradient(node)) {
          throw RunFailure(analysis.task_of.at(node), "only a run shows what autograd saves");
        }
      }
      for (const TaskId task : record_run(analysis, method, examples[i], caller, RunMode::kShapes, result)) {
        if (result.sizing.method == "shapes") {
          result.sizing.method = "upper_bound";
        }
        result.sizing.nodes.push_back(analysis.graph.tasks[task].name);
      }
      continue;
    } catch (const RunFailure& failure) {
      // A wrong example ends up here too. The real kernels then say what is wrong with it.
      result.graph.steps.resize(steps);
      for (const TaskId task : IdRange(method.entry, method.exit)) {
        result.signatures[task].clear();
      }
      result.sizing.method = "example_run";
      result.sizing.nodes.push_back(analysis.graph.tasks[failure.task].name);
    }
    try {
      record_run(analysis, method, examples[i], caller, RunMode::kData, result);
    } catch (const RunFailure& failure) {
      fail_on_example(analysis, method, examples[i], failure);
    }
  }
  return result;
}

Model build_model(const Analysis& analysis, const Examples& examples) {
  Model model = size_values(analysis, examples.largest);
  for (const std::vector<Inputs>& inputs : examples.others) {
    Model other = size_values(analysis, inputs);
    for (const TaskId id : other.signatures.ids()) {
      model.signatures[id].merge(other.signatures[id]);
    }
    if (model.sizing.method == "shapes" || other.sizing.method == "example_run") {
      model.sizing = other.sizing;
    }
    model.other_examples.push_back(std::move(other.graph));
  }
  share_cache(model.graph, model.other_examples);
  for (const jit::Node* node : analysis.nodes) {
    model.nodes.add(node);
  }
  model.source = {fingerprint(analysis), examples.methods, examples.outlines, describe_examples(examples.largest),
                  canonical_device(caller_device(examples.largest).str())};
  if (const Inputs& first = examples.largest.front(); !first.empty() && first[0].isModule()) {
    for (const jit::NameValue& attribute : first[0].toModule().named_attributes()) {
      model.source.attributes.push_back(attribute.name);
    }
  }
  return model;
}

}  // namespace cleave
