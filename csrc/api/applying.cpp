// Applies a plan to a module, which gives the split module.

#include <algorithm>

#include "api/planning.h"
#include "shard/planned.h"
#include "support/guard.h"
#include "transform/fuse/fuse.h"
#include "transform/fuse/planned.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

jit::Module apply_here(const jit::Module& module, Planned planned) {
  return guarded("apply the plan",
                 [&] { return apply_plan(module, planned.plan, std::move(planned.analysis), Relocation::kCopy); });
}

}  // namespace

Analysis analyze_as_planned(const jit::Module& module, const Plan& plan) {
  Analysis analysis = analyze_methods(module, plan.methods, analysis_options(plan), plan.examples);
  if (const std::string own = fingerprint(analysis); own != plan.fingerprint) {
    fail("the plan was made for another model: its fingerprint is {}, and this model's is {}\n  plan this model anew",
         plan.fingerprint, own);
  }
  return analysis;
}

Planned adopt_plan(const jit::Module& module, const Plan& plan) {
  return guarded("apply the plan", [&] {
    Planned planned{plan, analyze_as_planned(module, plan)};
    if (!is_up_to_date(plan, planned.analysis)) {
      planned.plan = revise(module, plan);
      planned.analysis = analyze_as_planned(module, planned.plan);
    }
    shard::cut_as_planned(planned.analysis, planned.plan.cuts);
    fuse_as_planned(planned.analysis, planned.plan.groups);
    return planned;
  });
}

jit::Module apply_plan(const jit::Module& module, const Plan& plan, Analysis analysis, Relocation relocation) {
  const Layout layout = layout_of(plan, analysis, relocation != Relocation::kLabel);
  if (layout.stages.empty()) {
    Relocator relocator(relocation);
    return DeepCopy([&](const at::Tensor& tensor) { return relocator(tensor, tensor.device()); })(module._ivalue())
        .toModule();
  }
  const auto device_of = [&](const jit::Node* node) { return layout.placement.device[analysis.task_of.at(node)]; };
  const bool packs =
      std::ranges::any_of(analysis.methods, [](const MethodAnalysis& each) { return has_layers(*each.program.graph); });
  for (const MethodAnalysis& method : analysis.methods) {
    pass_images_on(*method.program.graph, [&](const jit::Node* maker, const jit::Node* reader) {
      return device_of(maker) == device_of(reader);
    });
    if (packs) {
      put_results_in_arena(*method.program.graph);
    }
  }
  jit::Module result = rewrite(module, std::move(analysis), layout, relocation);
  result.register_attribute(kPlanAttribute, c10::StringType::get(), plan.to_json());
  if (relocation != Relocation::kLabel) {
    run_fetches_ahead(result);
  }
  return result;
}

jit::Module apply(const jit::Module& module, const Plan& plan) {
  return apply_here(module, adopt_plan(module, plan));
}

jit::Module split(const jit::Module& module, const Inputs& example, const Config& config) {
  return apply_here(module, plan_module(module, example, config));
}

std::optional<Plan> plan_of(const jit::Module& module) {
  const c10::IValue text = module.attr(kPlanAttribute, c10::IValue());
  return text.isString() ? std::optional(Plan::from_json(text.toStringRef())) : std::nullopt;
}

}  // namespace cleave
