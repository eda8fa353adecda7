#include "plan/follow_edits.h"

#include <algorithm>

#include "api/fused_planning.h"
#include "api/options.h"
#include "api/planning.h"
#include "frontend/example_json.h"
#include "frontend/machine.h"
#include "graph/verify.h"
#include "ir/values.h"
#include "partition/multi_example.h"
#include "plan/build.h"
#include "plan/edits.h"
#include "plan/resolve.h"
#include "support/guard.h"

namespace cleave {
namespace {

constexpr const char* kGiveTheExample = "give the example that it was planned on: to revise, or with --inputs";

/// The recorded examples as stand-ins, but `example` in place of those of `forward`.
Examples examples_for(const jit::Module& module, const Plan& plan, const Inputs& example) {
  const c10::Device caller = to_torch_device(plan.caller);
  DeepCopy to_caller([&](const at::Tensor& tensor) { return is_present(caller) ? tensor.to(caller) : tensor; });
  std::vector<Method> methods;
  for (const std::string& name : plan.methods) {
    if (name == "forward" && !example.empty()) {
      methods.push_back({name, example});
      continue;
    }
    for (const Plan::Example& recorded : plan.examples) {
      if (recorded.method == name) {
        methods.push_back({name, stand_in_example(recorded.arguments)});
        methods.back().example =
            to_caller(c10::ivalue::Tuple::create(methods.back().example)).toTupleRef().elements().vec();
      }
    }
    if (methods.empty() || methods.back().name != name) {
      fail("it records no example for {}", name);
    }
  }
  return bind_examples(module, methods);
}

struct Resized {
  Examples examples;
  SizedGraph sized;
  std::vector<TaskGraph> others;
  bool has_new_example = false;
};

Resized size_again(const jit::Module& module, const Plan& plan, const Inputs& example) {
  Analysis analysis = analyze_as_planned(module, plan);
  Resized result;
  result.has_new_example = !example.empty();
  try {
    result.examples = examples_for(module, plan, example);
    result.sized = size_as_planned(analysis, plan.groups, result.examples.largest);
    result.others = size_others(analysis, result.examples.others, result.sized);
  } catch (const Error& error) {
    if (!example.empty()) {
      throw;
    }
    const std::string_view cause = error.what();
    fail("the edited plan cannot be sized from what it records: {}\n  {}", cause.substr(0, cause.find("\n  give")),
         kGiveTheExample);
  }
  if (example.empty() && result.sized.sizing.method == "example_run") {
    fail("the edited plan cannot be sized from what it records: the model's sizes depend on its data\n  {}",
         kGiveTheExample);
  }
  return result;
}

Plan recompute(const Plan& edited, Resized resized) {
  const Plan old = with_caller_offered(edited);
  const Config keys{.objective = old.objective.name, .memory_model = old.memory_model, .time_model = old.time_model};
  memory_model_of(keys);
  const Devices devices = devices_of(old);
  TaskGraph& graph = resized.sized.graph;
  restore_support(old, devices, graph);
  CostModel model{objective_of(keys), time_model_of(keys), recorded_costs(old, graph, devices)};
  if (old.examples.empty() || (resized.has_new_example && resized.examples.outlines.front() != old.examples.front())) {
    model.costs.times = {};  // They were measured on other shapes.
  }
  auto [placement, stages, reasons] = follow_edits(old, graph, devices);
  const ExactMemory used = worst_memory(graph, resized.others, devices, placement);
  verify(graph, devices, placement, stages, used.memory);
  const Placed placed = evaluate_placement(Lowering(graph, devices, model), placement);

  Plan plan = describe(graph, devices, placement, stages, used, model.costs);
  const Edits edits = edits_of(old);
  plan.fingerprint = old.fingerprint;
  plan.groups = old.groups;
  plan.strategy = edits.stages || edits.modules ? "edited" : old.strategy;
  plan.time_model = old.time_model;
  plan.objective = {old.objective.name, placed.value, placed.lower_bound};
  plan.methods = old.methods;
  plan.examples = resized.examples.outlines;
  plan.move_random_ops = old.move_random_ops;
  plan.sizing = resized.sized.sizing;
  plan.reasons = std::move(reasons);
  seal(plan);
  return plan;
}

}  // namespace

Plan revise(const jit::Module& module, const Plan& plan, const Inputs& example) {
  return guarded("revise the plan", [&] {
    if (!edits_of(plan).any()) {
      return plan;
    }
    Resized resized = size_again(module, plan, example);
    try {
      return recompute(plan, std::move(resized));
    } catch (const Error& error) {
      fail("the edited plan cannot run: {}", error.what());
    }
  });
}

}  // namespace cleave
