#include "frontend/sizing.h"

#include "alias/operators.h"
#include "frontend/binding.h"
#include "frontend/sizing/cache.h"
#include "frontend/sizing/interpreter.h"
#include "frontend/sizing/other_inputs.h"
#include "frontend/sizing/packed_weights.h"
#include "graph/devices.h"
#include "support/fail.h"
#include "support/mapped_ranges.h"

namespace cleave {
namespace {

constexpr std::size_t kMostCountsVariedAlone = 4;
constexpr int kMostCalls = 2048;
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
  Sizer(const Analysis& analysis, const std::vector<Inputs>& examples, ExampleValues* values = nullptr)
      : analysis_(analysis),
        examples_(examples),
        values_(values),
        caller_(caller_device(examples)),
        model_(unsized()),
        packed_(add_packed_weights(analysis, model_.graph)) {
    for (std::size_t at = 0; at < examples.size(); ++at) {
      firsts_.push_back(run_example(analysis.methods[at], examples[at]));
    }
  }

  /// Makes room for what the example alone does not show: other strides, other counts, and later calls.
  void add_other_runs() {
    for (std::size_t at = 0; at < examples_.size(); ++at) {
      const MethodAnalysis& method = analysis_.methods[at];
      const auto& [mode, summary] = firsts_[at];
      const bool has_own_counts = mode == RunMode::kData && summary.has_counts;
      add_other_layouts(method, examples_[at],
                        has_own_counts ? add_full_counts(method, examples_[at]) : RunOptions{mode});
      if (summary.counts_steer) {
        add_lower_counts(method, examples_[at], summary);
      }
      if (!summary.is_steady) {
        add_later_call(method, examples_[at], mode);
      }
    }
  }

  Model finish() && {
    add_packed_reads(packed_, model_.graph);
    return std::move(model_);
  }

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
      const RunSummary summary = record_run(analysis_, method, example, caller_, {.values = values_}, model_);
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
      const RunOptions with_data{.mode = RunMode::kData, .values = values_};
      return {RunMode::kData, record_run(analysis_, method, example, caller_, with_data, model_)};
    } catch (const RunFailure& failure) {
      fail_on_example(analysis_, method, example, failure);
    }
  }

  /// Runs one method alone, into a model of its own. Throws RunFailure.
  [[nodiscard]] std::pair<Model, RunSummary> run_alone(const MethodAnalysis& method, const Inputs& inputs,
                                                       const RunOptions& options) const {
    Model other = unsized();
    other.graph.weights = model_.graph.weights;
    const RunSummary summary = record_run(analysis_, method, inputs, caller_, options, other);
    other.bounds = summary.bounds;
    return {std::move(other), summary};
  }

  /// Makes room for a run. Returns the task at which it fails, if it does: such inputs need no room.
  std::optional<TaskId> add_run(const MethodAnalysis& method, const Inputs& inputs, const RunOptions& options) {
    try {
      Model other = run_alone(method, inputs, options).first;
      merge_findings(other, model_);
      if (!merge_run(method, other.graph, model_.graph)) {
        model_.other_examples.push_back(std::move(other.graph));
      }
      return std::nullopt;
    } catch (const RunFailure& failure) {
      return failure.task;
    }
  }

  /// Adds a run on the example's data in which counts are at their bounds. Returns the options with which that worked.
  RunOptions add_full_counts(const MethodAnalysis& method, const Inputs& example) {
    for (const bool fills_masks : {true, false}) {  // A model may raise if some mask has any element set.
      if (RunOptions options{.mode = RunMode::kFullCounts, .fills_masks = fills_masks};
          !add_run(method, example, options)) {
        return options;
      }
    }
    return {RunMode::kData};
  }

  void add_other_layouts(const MethodAnalysis& method, const Inputs& example, const RunOptions& options) {
    std::set<std::vector<std::int64_t>> tried{telling_strides(example)};
    for (const InputLayout layout : {InputLayout::kContiguous, InputLayout::kReversed, InputLayout::kChannelsLast}) {
      std::set<std::size_t> kept;
      for (const CacheArgument& cache : method.program.cache) {  // It is laid out by the method that returned it.
        kept.insert(cache.input);
      }
      while (true) {
        const Inputs inputs = in_layout(example, layout, kept, options.mode != RunMode::kShapes);
        const std::optional<TaskId> failed =
            tried.insert(telling_strides(inputs)).second ? add_run(method, inputs, options) : std::nullopt;
        if (!failed) {
          break;
        }
        kept.merge(arguments_behind(analysis_.nodes[*failed]));  // A `view` refuses them, but perhaps not the others.
      }
    }
  }

  /// A size may fall as a count rises, or be largest in between.
  void add_lower_counts(const MethodAnalysis& method, const Inputs& example, const RunSummary& summary) {
    add_run(method, example, {.share = 0});
    add_run(method, example, {.share = 0.5});
    if (summary.bounds.size() > 1 && summary.bounds.size() <= kMostCountsVariedAlone) {
      for (const auto& [task, bound] : summary.bounds) {
        add_run(method, example, {.share = 0, .only = task});
      }
    }
  }

  /// Adds the largest of the calls until the module's state repeats.
  void add_later_call(const MethodAnalysis& method, const Inputs& example, RunMode mode) {
    const RunSummary summary = run_alone(method, example, {.mode = mode, .most_calls = kMostCalls}).second;
    int call = summary.largest_call;
    if (!summary.is_steady && 2 * call > summary.calls) {
      model_.sizing.calls = call = kCallsOfEndlessGrowth;
    }
    if (call > 1) {
      add_run(method, example, {.mode = mode, .most_calls = call});
    }
  }

  const Analysis& analysis_;
  const std::vector<Inputs>& examples_;
  ExampleValues* values_;
  c10::Device caller_;
  Model model_;
  PackedWeights packed_;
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

ExampleValues example_values(const Analysis& analysis, const std::vector<Inputs>& examples) {
  ExampleValues values;
  Sizer(analysis, examples, &values).finish();
  return values;
}

Model build_model(const Analysis& analysis, const Examples& examples) {
  Model model = size_with_other_runs(analysis, examples.largest);
  for (const std::vector<Inputs>& inputs : examples.others) {
    Model other = size_with_other_runs(analysis, inputs);
    merge_findings(other, model);
    other.sizing.calls = model.sizing.calls = std::max(model.sizing.calls, other.sizing.calls);
    if (model.sizing.method == "shapes" || other.sizing.method == "example_run") {
      model.sizing = other.sizing;
    }
    model.other_examples.push_back(std::move(other.graph));
    std::ranges::move(other.other_examples, std::back_inserter(model.other_examples));
  }
  share_cache(model.graph, model.other_examples);
  MappedRanges ranges;
  for (const auto& [storage, weight] : analysis.weight_of) {  // Weights without data will be loaded from a file.
    model.graph.weights[weight].is_mapped =
        !analysis.options.weights_stay &&
        (storage->device().is_meta() ||
         (storage->device().is_cpu() && ranges.find(storage->data(), storage->nbytes())));
  }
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
