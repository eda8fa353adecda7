#include "frontend/sizing.h"

#include "alias/operators.h"
#include "frontend/binding.h"
#include "frontend/sizing/cache.h"
#include "frontend/sizing/interpreter.h"
#include "frontend/sizing/other_inputs.h"
#include "frontend/sizing/packed_weights.h"
#include "graph/devices.h"
#include "support/fail.h"

namespace cleave {
namespace {

constexpr int kMostCallsOnShapes = 256;
constexpr int kMostCallsOnData = 8;
/// State that grows for ever has no peak. The plan then holds this many calls.
constexpr int kCallsOfEndlessGrowth = 3;

/// Adds what a further run has found out about the tasks.
void merge_findings(Model& other, Model& model) {
  for (const TaskId id : other.signatures.ids()) {
    model.signatures[id].merge(other.signatures[id]);
    model.graph.tasks[id].kernels = std::max(model.graph.tasks[id].kernels, other.graph.tasks[id].kernels);
  }
  for (const auto& [task, bound] : other.bounds) {
    model.bounds[task] = std::max(model.bounds[task], bound);
  }
}

/// Sizes one example for each method.
class Sizer {
 public:
  Sizer(const Analysis& analysis, const std::vector<Inputs>& examples)
      : analysis_(analysis), examples_(examples), caller_(caller_device(examples)), model_(unsized()) {
    add_packed_weights(analysis, model_.graph);
    for (std::size_t at = 0; at < examples.size(); ++at) {
      firsts_.push_back(run_example(analysis.methods[at], examples[at]));
    }
  }

  /// Makes room for what the example alone does not show: other strides, other counts, and later calls.
  void add_other_runs() {
    for (std::size_t at = 0; at < examples_.size(); ++at) {
      const MethodAnalysis& method = analysis_.methods[at];
      const auto& [mode, summary] = firsts_[at];
      add_other_inputs(method, examples_[at], mode, summary);
      if (!summary.is_steady) {
        add_later_call(method, examples_[at], mode);
      }
    }
  }

  Model finish() && { return std::move(model_); }

 private:
  struct FirstRun {
    RunMode mode;
    RunSummary summary;
  };

  [[nodiscard]] Model unsized() const {
    return {analysis_.graph, {"shapes", {}}, IdVector<TaskId, std::set<Signature>>(analysis_.graph.tasks.size())};
  }

  FirstRun run_example(const MethodAnalysis& method, const Inputs& example) {
    const std::size_t steps = model_.graph.steps.size();
    try {
      for (const jit::Node* node : method.effects.order) {
        if (takes_gradient(node)) {
          throw RunFailure(analysis_.task_of.at(node), "only a run shows what autograd saves");
        }
      }
      const RunSummary summary = record_run(analysis_, method, example, caller_, {}, model_);
      for (const auto& [task, bound] : summary.bounds) {
        if (model_.sizing.method == "shapes") {
          model_.sizing.method = "upper_bound";
        }
        model_.sizing.nodes.push_back(analysis_.graph.tasks[task].name);
        model_.bounds[task] = bound;
      }
      return {RunMode::kShapes, summary};
    } catch (const RunFailure& failure) {
      // A wrong example ends up here too. The real kernels then say what is wrong with it.
      model_.graph.steps.resize(steps);
      for (const TaskId task : IdRange(method.entry, method.exit)) {
        model_.signatures[task].clear();
      }
      model_.sizing.method = "example_run";
      model_.sizing.nodes.push_back(analysis_.graph.tasks[failure.task].name);
    }
    try {
      return {RunMode::kData, record_run(analysis_, method, example, caller_, {RunMode::kData}, model_)};
    } catch (const RunFailure& failure) {
      fail_on_example(analysis_, method, example, failure);
    }
  }

  /// Runs one method alone. Throws RunFailure.
  [[nodiscard]] std::pair<Model, RunSummary> run_alone(const MethodAnalysis& method, const Inputs& inputs,
                                                       const RunOptions& options) const {
    Model other = unsized();
    other.graph.weights = model_.graph.weights;
    const RunSummary summary = record_run(analysis_, method, inputs, caller_, options, other);
    other.bounds = summary.bounds;
    return {std::move(other), summary};
  }

  void keep(const MethodAnalysis& method, Model other) {
    merge_findings(other, model_);
    if (!merge_run(method, other.graph, model_.graph)) {
      model_.other_examples.push_back(std::move(other.graph));
    }
  }

  /// Returns false if the method fails on these inputs, which then need no room.
  bool add_run(const MethodAnalysis& method, const Inputs& inputs, const RunOptions& options) {
    try {
      keep(method, run_alone(method, inputs, options).first);
      return true;
    } catch (const RunFailure&) {
      return false;
    }
  }

  void add_other_inputs(const MethodAnalysis& method, const Inputs& example, RunMode mode, const RunSummary& summary) {
    const bool fills = mode == RunMode::kData && summary.has_counts && add_run(method, example, {RunMode::kFullCounts});
    for (const Inputs& inputs : in_other_layouts(method, example, mode == RunMode::kData)) {
      add_run(method, inputs, {fills ? RunMode::kFullCounts : mode});
    }
    if (summary.counts_steer) {  // A size may fall as a count rises, or be largest in between.
      add_run(method, example, {.share = 0});
      add_run(method, example, {.share = 0.5});
    }
  }

  /// Sizes the call at which the module's state has stopped growing, or after which the method fails.
  void add_later_call(const MethodAnalysis& method, const Inputs& example, RunMode mode) {
    int calls = kCallsOfEndlessGrowth;
    try {
      const int most_calls = mode == RunMode::kShapes ? kMostCallsOnShapes : kMostCallsOnData;
      auto [other, summary] = run_alone(method, example, {.mode = mode, .most_calls = most_calls});
      if (summary.is_steady) {
        keep(method, std::move(other));
        return;
      }
    } catch (const RunFailure& failure) {
      calls = failure.calls_before;
    }
    if (calls > 1) {
      add_run(method, example, {.mode = mode, .most_calls = calls});
    }
  }

  const Analysis& analysis_;
  const std::vector<Inputs>& examples_;
  c10::Device caller_;
  Model model_;
  std::vector<FirstRun> firsts_;
};

Model size_with_other_runs(const Analysis& analysis, const std::vector<Inputs>& examples) {
  Sizer sizer(analysis, examples);
  sizer.add_other_runs();
  return std::move(sizer).finish();
}

}  // namespace

void fail_on_example(const Analysis& analysis, const MethodAnalysis& method, const Inputs& example,
                     const RunFailure& failure) {
  fail("{} fails on the example {}\n  at {}: {}\n  give inputs with shapes and dtypes that the model takes",
       method.program.method, describe_arguments(example), analysis.graph.tasks[failure.task].name, failure.what());
}

Model size_values(const Analysis& analysis, const std::vector<Inputs>& examples) {
  return Sizer(analysis, examples).finish();
}

Model build_model(const Analysis& analysis, const Examples& examples) {
  Model model = size_with_other_runs(analysis, examples.largest);
  for (const std::vector<Inputs>& inputs : examples.others) {
    Model other = size_with_other_runs(analysis, inputs);
    merge_findings(other, model);
    if (model.sizing.method == "shapes" || other.sizing.method == "example_run") {
      model.sizing = other.sizing;
    }
    model.other_examples.push_back(std::move(other.graph));
    std::ranges::move(other.other_examples, std::back_inserter(model.other_examples));
  }
  share_cache(model.graph, model.other_examples);
  for (const jit::Node* node : analysis.nodes) {
    model.nodes.add(node);
  }
  model.source = {fingerprint(analysis), examples.methods, examples.outlines, describe_examples(examples.largest),
                  canonical_device(caller_device(examples.largest).str())};
  model.source.constants = hash_of_constants(analysis);
  if (const Inputs& first = examples.largest.front(); !first.empty() && first[0].isModule()) {
    for (const jit::NameValue& attribute : first[0].toModule().named_attributes()) {
      model.source.attributes.push_back(attribute.name);
    }
  }
  return model;
}

}  // namespace cleave
