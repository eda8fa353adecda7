#include <cleave/cleave.h>

#include <string_view>
#include <utility>

#include "api/planning.h"
#include "plan/edits.h"
#include "planner/planner.h"
#include "shard/planned.h"
#include "support/guard.h"
#include "transform/fuse/planned.h"

namespace cleave {
namespace {

constexpr const char* kGiveTheExample = "give the example that it was planned on: to revise, or with --inputs";

bool has_other_constants(const Plan& plan, const Analysis& analysis) {
  return !plan.constants.empty() && plan.constants != hash_of_constants(analysis);
}

/// The model that a plan is for, sized on `example` or else on what the plan records. `subject` starts each error.
Model model_as_planned(const jit::Module& module, Analysis analysis, const Plan& plan, const Inputs& example,
                       std::string_view subject) {
  Model model;
  try {
    const Examples examples = recorded_examples(module, plan, example);
    model = build_model(analysis, examples);
    if (!plan.cuts.empty()) {
      shard::cut_as_planned(analysis, plan.cuts, model.sizing.method == "example_run");
      model = shard::size_cut(analysis, plan.cuts, model, examples);
    }
    if (!plan.groups.empty()) {
      model = fuse_as_planned(analysis, plan.groups, model, examples);
    }
  } catch (const Error& error) {
    if (!example.empty()) {
      throw;
    }
    const std::string_view cause = error.what();
    fail("{} cannot be sized from what it records: {}\n  {}", subject, cause.substr(0, cause.find("\n  give")),
         kGiveTheExample);
  }
  if (example.empty() && model.sizing.method == "example_run") {
    fail("{} cannot be sized from what it records: the model's sizes depend on its data\n  {}", subject,
         kGiveTheExample);
  }
  return model;
}

}  // namespace

bool is_up_to_date(const Plan& plan, const Analysis& analysis) {
  return !edits_of(plan).any() && !has_other_constants(plan, analysis);
}

Plan revise(const jit::Module& module, const Plan& plan, const Inputs& example) {
  return guarded("revise the plan", [&] {
    Analysis analysis = analyze_as_planned(module, plan);
    if (is_up_to_date(plan, analysis)) {
      return plan;
    }
    const bool same_constants = !has_other_constants(plan, analysis);
    const char* subject =
        same_constants ? "the edited plan" : "the plan was made for a model with other constants, and";
    Model model = model_as_planned(module, std::move(analysis), plan, example, subject);
    const bool same_inputs =
        !plan.examples.empty() && (example.empty() || model.source.examples[0] == plan.examples[0]);
    try {
      return revise(std::move(model), plan, same_inputs && same_constants);
    } catch (const Error& error) {
      fail("{} cannot run: {}", subject, error.what());
    }
  });
}

}  // namespace cleave
