#include "planner/planner.h"

#include <algorithm>
#include <utility>

#include "graph/placement.h"
#include "partition/strategy.h"
#include "partition/stream/stream.h"
#include "plan/build.h"
#include "plan/edits.h"
#include "plan/follow_edits.h"
#include "plan/resolve.h"
#include "planner/advice.h"
#include "planner/early_sends.h"
#include "planner/resolve.h"
#include "planner/selector.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

Plan verify_and_build(const PlanRequest& request, Decision decision) {
  const auto& [model, devices, options] = request;
  decision.placement.early = choose_early_sends(model, devices, decision.placement);
  const ExactMemory memory = worst_memory(model.graph, model.other_examples, devices, decision.placement);
  verify(model.graph, devices, decision.placement, decision.stages, memory.memory);
  return build_plan(model, devices, options.keys, options.model.costs, decision, memory);
}

/// Lines for an error, if the memory that the model needs rests on upper bounds. They name the largest.
std::string note_on_bounds(const Model& model) {
  if (model.bounds.empty()) {
    return "";
  }
  const auto [task, bound] = *std::ranges::max_element(model.bounds, {}, [](const auto& each) { return each.second; });
  const std::size_t others = model.bounds.size() - 1;
  return fmt::format(
      "\n  these sizes are upper bounds, as they depend on data: {} is planned to give {}{}"
      "\n  if your data gives fewer, state the most that it does in bounds",
      model.graph.tasks[task].name, bound,
      others > 0 ? fmt::format(", beside {}", count_of(others, "other bound")) : "");
}

/// The options that a plan records.
PlanOptions recorded_options(const Plan& plan) {
  const Edits edits = edits_of(plan);
  return {.strategy = edits.stages || edits.modules ? "edited" : plan.strategy,
          .objective = plan.objective.name,
          .move_random_ops = plan.move_random_ops,
          .bounds = plan.bounds,
          .cache = plan.cache,
          .donate = plan.donate,
          .frequency = plan.frequency,
          .memory_model = plan.memory_model,
          .time_model = plan.time_model};
}

}  // namespace

void check_options(const PlanOptions& config) {
  check_strategy(config.strategy);
  objective_of(config);
  time_model_of(config);
  shard_mode_of(config);
  if (config.strategy != "aot_based" && !(config.node_to_partition.empty() && config.partition_to_devices.empty())) {
    fail("node_to_partition and partition_to_devices mean nothing to {}\n  use the strategy aot_based",
         config.strategy);
  }
  if (config.one_stage_each && config.strategy != "auto") {
    fail("one_stage_each means nothing to {}\n  use the strategy auto", config.strategy);
  }
  if (!is_identifier(config.stage_prefix + "0")) {
    fail("the stage_prefix '{}' cannot start a function's name\n  use letters, digits and _, with no digit first",
         config.stage_prefix);
  }
  if (config.donate && config.cache.empty()) {
    fail("donate is set, and there is no cache to give up\n  name its arguments in cache");
  }
  if (!config.cache.empty() &&
      (config.saturate_host || std::ranges::any_of(config.devices, std::identity(), &Device::rank))) {
    fail("a cache stays on one device of this process\n  plan it without saturate_host, and on one rank");
  }
  const Devices devices(config.devices, "cpu", memory_model_of(config), config.in_flight);
  if (const std::string_view objection = objection_to_offloading(devices, config);
      overflow_of(config) == Overflow::kStream && !objection.empty()) {
    fail("overflow is stream, which {}", objection);
  }
}

PlanRequest resolve(Model model, const PlanOptions& options) {
  Devices devices(options.devices, model.source.caller, memory_model_of(options), options.in_flight);
  select_widest_first(model.graph, options.bounds, "bounds", Idle::kRefused);  // Throws for a name that is wrong.
  apply_restrictions(devices, options, model);
  StrategyOptions resolved = strategy_options(options, model, devices);
  return {std::move(model), std::move(devices), std::move(resolved)};
}

Plan plan(const PlanRequest& request) {
  const auto& [model, devices, options] = request;
  try {
    Placed placed = place_for_all(model.graph, model.other_examples, devices, options.keys.strategy, options);
    std::vector<Stage> stages = cut_into_stages(model.graph, placed.placement, options.keys.stage_prefix);
    return verify_and_build(request, {std::move(placed.placement), std::move(stages), placed.value, placed.lower_bound,
                                      std::move(placed.why_not_earlier)});
  } catch (const NoPlacement& error) {
    fail_to_place("{}{}", error.what(), note_on_bounds(model));
  }
}

Plan plan(Model model, const PlanOptions& options) {
  if (!options.advise) {
    return plan(resolve(std::move(model), options));
  }
  const auto replan = [&](const PlanOptions& other) { return plan(resolve(model, other)); };
  Plan result = replan(options);
  result.advice = advise(result, options, replan);
  return result;
}

Plan revise(Model model, const Plan& edited, bool same_inputs) {
  const Plan old = with_caller_offered(edited);
  const PlanOptions keys = recorded_options(old);
  memory_model_of(keys);  // Throws if an edit has misspelled it.
  const Devices devices = devices_of(old);
  restore_support(old, devices, model.graph);
  model.groups = old.groups;
  model.cuts = old.cuts;
  CostModel costs{objective_of(keys), time_model_of(keys), recorded_costs(old, model.graph, devices)};
  if (!same_inputs) {
    costs.costs.times = {};
  }

  Decision decision = follow_edits(old, model.graph, devices);
  const bool offloads = !decision.placement.offloaded.empty();
  Placed placed = offloads ? schedule_fetches(model.graph, model.other_examples, devices, costs, decision.placement)
                           : evaluate_placement(Lowering(model.graph, devices, costs), decision.placement);
  decision.placement = std::move(placed.placement);
  decision.value = placed.value;
  decision.lower_bound = offloads ? offloading_bound(model.graph, devices, costs, placed.value) : placed.lower_bound;
  Plan revised = verify_and_build({std::move(model), devices, {keys, costs}}, decision);
  revised.limits = old.limits;
  return revised;
}

}  // namespace cleave
