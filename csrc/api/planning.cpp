#include "api/planning.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "frontend/config.h"
#include "frontend/machine.h"
#include "frontend/profiler.h"
#include "ir/cache.h"
#include "ir/node_kinds.h"
#include "plan/resolve.h"
#include "planner/advice.h"
#include "planner/planner.h"
#include "shard/planned.h"
#include "shard/search.h"
#include "support/guard.h"
#include "transform/accelerate/accelerate.h"
#include "transform/fuse/planned.h"

namespace cleave {
namespace {

Model checked_model(const Analysis& analysis, const Examples& examples, const PlanOptions& options) {
  if (std::ranges::any_of(analysis.graph.tasks, is_fused, &Task::op)) {
    fail("the module is fused, which hides its operators from a plan\n  split the original, with fuse set");
  }
  check_names(analysis.graph, options);
  return build_model(analysis, examples);
}

/// Throws if `cache` or `frequency` names what the methods lack.
void check_method_keys(const jit::Module& module, const std::vector<std::string>& methods,
                       const AnalysisOptions& options) {
  constexpr double kMostFrequent = 1e9;
  for (const auto& entry : options.cache) {
    if (std::ranges::none_of(methods, [&](const std::string& method) {
          return find_method(module, method).function().getSchema().argumentIndexWithName(entry.first) > 0;
        })) {
      fail("cache has '{}', which is no argument of {}\n  name the argument that takes the state", entry.first,
           fmt::join(methods, " or "));
    }
  }
  for (const auto& [method, frequency] : options.frequency) {
    if (std::ranges::count(methods, method) == 0 || !(frequency >= 1 / kMostFrequent && frequency <= kMostFrequent)) {
      fail("frequency has {} for '{}'\n  give numbers above zero, for any of: {}", frequency, method,
           fmt::join(methods, ", "));
    }
  }
}

/// A plan, and the analysis of the program as the plan has it, unless that is the original.
struct Outcome {
  Plan plan;
  std::optional<Analysis> analysis{};
};

/// Packed weights take memory, and a fused group cannot be cut and holds all its inputs at once. So a model may fit
/// only with fewer groups. Returns the first plan that fits: with layers on the host, with all chains and norms, with
/// only those that an unfused plan puts on the host, or with none.
Outcome plan_fused(const std::function<Analysis()>& analyse, const Examples& examples, const PlanRequest& request) {
  if (!examples.others.empty()) {
    fail(
        "fuse chooses its groups by one example, and a method has several\n  give one that is the largest in every "
        "dimension");
  }
  const auto fused_if_it_fits = [&](const FusionScope& scope) -> std::optional<Outcome> {
    Analysis analysis = analyse();
    const PlanRequest fused = fuse_request(analysis, request, examples, scope);
    std::optional<Plan> planned = plan_if_it_fits(fused);
    return planned ? std::optional(Outcome{*std::move(planned), std::move(analysis)}) : std::nullopt;
  };
  const auto is_host = [&](DeviceId id) { return request.devices[id].device == "cpu"; };
  std::optional<Plan> unfused;
  std::optional<Outcome> outcome;
  if (!request.options.keys.fuse_exact && std::ranges::all_of(request.devices.offered(), is_host)) {
    outcome = fused_if_it_fits({.packs = true});
  } else if (!request.options.keys.fuse_exact && std::ranges::any_of(request.devices.offered(), is_host)) {
    unfused = plan_if_it_fits(request);
    outcome = unfused ? fused_if_it_fits({.packs = true, .devices = devices_in(*unfused, request)}) : std::nullopt;
  }
  if (!outcome) {
    outcome = fused_if_it_fits({});
  }
  if (outcome) {
    return *std::move(outcome);
  }
  Plan whole = unfused ? *std::move(unfused) : plan(request);
  outcome = fused_if_it_fits({.devices = devices_in(whole, request), .only_on_host = true});
  return outcome ? *std::move(outcome) : Outcome{std::move(whole), analyse()};
}

/// Plans the whole operators, and cuts some only if that fails or leaves them on a slower device.
Outcome plan_rewritten(const shard::Subject& subject) {
  const bool fuses = subject.request.options.keys.fuse;
  std::optional<shard::CutPlan> cut;
  std::optional<Outcome> whole;
  try {
    whole = fuses ? plan_fused(subject.analyse, subject.examples, subject.request) : Outcome{plan(subject.request)};
  } catch (const NoPlacement& refusal) {
    cut = shard::cut_to_fit(subject, refusal);
  }
  if (whole) {
    cut = shard::cut_to_speed_up(subject, whole->plan);
  }
  if (!cut) {
    return std::move(whole).value();
  }
  if (!fuses) {
    return {std::move(cut->plan), std::move(cut->analysis)};
  }
  const auto analyse_and_cut = [&] {
    Analysis analysis = subject.analyse();
    shard::cut_as_planned(analysis, cut->plan.cuts, cut->plan.sizing.method == "example_run");
    return analysis;
  };
  return plan_fused(analyse_and_cut, subject.examples, cut->request);
}

}  // namespace

std::optional<Plan> plan_if_it_fits(const PlanRequest& request) {
  try {
    return plan(request);
  } catch (const NoPlacement&) {
    return std::nullopt;
  }
}

Labels devices_in(const Plan& plan, const PlanRequest& request) {
  return placement_of(request.model.graph, stages_of(plan, request.model.graph, request.devices)).device;
}

void check_config(const Config& config) {
  check_options(options_of(with_devices_listed(config)));
}

Planned plan_analysed(const std::function<Analysis()>& analyse, const Examples& examples, const Config& config) {
  const PlanOptions options = options_of(with_memory_reported(with_devices_listed(config)));
  Analysis analysis = analyse();
  Model model = checked_model(analysis, examples, options);
  const auto plan_with = [&](Model own, const PlanOptions& keys) {
    return plan_rewritten({analyse, examples, analysis, resolve(std::move(own), keys)});
  };
  Outcome outcome;
  if (options.advise) {
    outcome = plan_with(model, options);
    outcome.plan.advice =
        advise(outcome.plan, options, [&](const PlanOptions& other) { return plan_with(model, other).plan; });
  } else {
    outcome = plan_with(std::move(model), options);
  }
  return {std::move(outcome.plan), outcome.analysis ? *std::move(outcome.analysis) : std::move(analysis)};
}

Analysis analyze_methods(const jit::Module& module, const std::vector<std::string>& methods,
                         const AnalysisOptions& options, const std::vector<Plan::Example>& outlines) {
  if (is_split(*module.type())) {
    fail("the module, or a part of it, is already split\n  split the original instead");
  }
  const auto prepare_method = [&](const std::string& name) {
    jit::Function& function = find_method(module, name).function();
    return with_cache(with_argument_forms(prepare(module, function), outlines), function.getSchema(), options.cache);
  };
  check_method_keys(module, methods, options);
  return analyze(c10::fmap(methods, prepare_method), options);
}

Planned plan_module(const jit::Module& module, const Inputs& example, const Config& config) {
  return guarded("plan the module", [&] {
    check_config(config);
    const Examples examples = requested_examples(module, example, config);
    return plan_analysed(
        [&] { return analyze_methods(module, examples.methods, analysis_options(config), examples.outlines); },
        examples, config);
  });
}

Plan plan(const jit::Module& module, const Inputs& example, const Config& config) {
  return plan_module(module, example, config).plan;
}

Profile profile(const jit::Module& module, const Inputs& example, const Config& config) {
  return guarded("profile the module", [&] {
    const Examples examples = requested_examples(module, example, config);
    const Analysis analysis = analyze_methods(module, examples.methods, analysis_options(config), examples.outlines);
    return measure_profile(analysis, examples.largest, config);
  });
}

std::string to_accelerate(const jit::Module& module, const Plan& plan) {
  return guarded("export the plan", [&] {
    if (!plan.cuts.empty()) {
      fail("the plan cuts operators into pieces, which a device_map cannot express\n  plan with shard set to off");
    }
    const Planned planned = adopt_plan(module, plan);
    return export_to_accelerate(module, planned.plan, planned.analysis, analyze_as_planned(module, planned.plan));
  });
}

}  // namespace cleave
