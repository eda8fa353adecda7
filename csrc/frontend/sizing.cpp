#include "frontend/sizing.h"

#include "alias/operators.h"
#include "frontend/binding.h"
#include "frontend/sizing/interpreter.h"
#include "support/fail.h"

namespace cleave {

void fail_on_example(const Analysis& analysis, const MethodAnalysis& method, const Inputs& example,
                     const RunFailure& failure) {
  fail("{} fails on the example {}\n  at {}: {}\n  give inputs with shapes and dtypes that the model takes",
       method.program.method, describe_arguments(example), analysis.graph.tasks[failure.task].name, failure.what());
}

SizedGraph size_values(const Analysis& analysis, const std::vector<Inputs>& examples) {
  const c10::Device caller = caller_device(examples);
  SizedGraph result{analysis.graph, {"shapes", {}}, IdVector<TaskId, std::set<Signature>>(analysis.graph.tasks.size())};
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
        result.sizing.method = result.sizing.method == "shapes" ? "upper_bound" : result.sizing.method;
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

std::vector<TaskGraph> size_others(const Analysis& analysis, const std::vector<std::vector<Inputs>>& others,
                                   SizedGraph& sized) {
  std::vector<TaskGraph> graphs;
  for (const std::vector<Inputs>& examples : others) {
    SizedGraph other = size_values(analysis, examples);
    for (const TaskId id : other.signatures.ids()) {
      sized.signatures[id].merge(other.signatures[id]);
    }
    if (sized.sizing.method == "shapes" || other.sizing.method == "example_run") {
      sized.sizing = other.sizing;
    }
    graphs.push_back(std::move(other.graph));
  }
  return graphs;
}

}  // namespace cleave
