#include <cleave/cleave.h>

#include <string_view>
#include <utility>

#include "api/planning.h"
#include "plan/edits.h"
#include "planner/planner.h"
#include "support/guard.h"
#include "transform/fuse/planned.h"

namespace cleave {
namespace {

constexpr const char* kGiveTheExample = "give the example that it was planned on: to revise, or with --inputs";

/// The model that a plan is for, sized on `example` or else on what the plan records.
Model model_as_planned(const jit::Module& module, const Plan& plan, const Inputs& example) {
  Analysis analysis = analyze_as_planned(module, plan);
  Model model;
  try {
    const Examples examples = recorded_examples(module, plan, example);
    model = build_model(analysis, examples);
    if (!plan.groups.empty()) {
      model = fuse_as_planned(analysis, plan.groups, model, examples);
    }
  } catch (const Error& error) {
    if (!example.empty()) {
      throw;
    }
    const std::string_view cause = error.what();
    fail("the edited plan cannot be sized from what it records: {}\n  {}", cause.substr(0, cause.find("\n  give")),
         kGiveTheExample);
  }
  if (example.empty() && model.sizing.method == "example_run") {
    fail("the edited plan cannot be sized from what it records: the model's sizes depend on its data\n  {}",
         kGiveTheExample);
  }
  return model;
}

}  // namespace

Plan revise(const jit::Module& module, const Plan& plan, const Inputs& example) {
  return guarded("revise the plan", [&] {
    if (!edits_of(plan).any()) {
      return plan;
    }
    Model model = model_as_planned(module, plan, example);
    const bool same_inputs =
        !plan.examples.empty() && (example.empty() || model.source.examples[0] == plan.examples[0]);
    try {
      return revise(std::move(model), plan, same_inputs);
    } catch (const Error& error) {
      fail("the edited plan cannot run: {}", error.what());
    }
  });
}

}  // namespace cleave
