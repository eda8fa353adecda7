#include "api/planning.h"

#include <algorithm>

#include "alias/operators.h"
#include "api/advice.h"
#include "api/fused_planning.h"
#include "api/options.h"
#include "api/restrictions.h"
#include "frontend/binding.h"
#include "frontend/device_list.h"
#include "frontend/machine.h"
#include "graph/verify.h"
#include "partition/multi_example.h"
#include "plan/build.h"
#include "plan/edits.h"
#include "support/guard.h"
#include "transform/split/rewrite.h"

namespace cleave {
namespace {

Devices find_devices(const Config& config, c10::Device caller) {
  std::vector<Device> devices = config.devices;
  for (Device& device : devices) {
    const c10::Device actual = to_torch_device(device.device);
    if (!device.memory && device.rank == 0) {
      device.memory = reported_memory(actual);
      device.reserve = device.reserve.value_or(usual_reserve(actual, device.memory.value_or(0)));
    }
  }
  return {std::move(devices), canonical_device(caller.str()), memory_model_of(config), config.in_flight};
}

/// Without `homes`, nothing is fused.
Planned plan_once(Analysis analysis, const Examples& examples, const Config& config, const Labels* homes) {
  if (std::ranges::any_of(analysis.graph.tasks, is_fused, &Task::op)) {
    fail("the module is fused, which hides its operators from a plan\n  split the original, with fuse set");
  }
  const Devices devices = find_devices(config, caller_device(examples.largest));
  SizedGraph sized = size_values(analysis, examples.largest);
  const std::vector<TaskGraph> others = size_others(analysis, examples.others, sized);
  apply_restrictions(analysis, devices, config, sized);
  const TaskGraph& graph = sized.graph;
  StrategyOptions options = strategy_options(config, analysis, examples.largest, graph, devices);
  const std::string model = fingerprint(analysis);
  std::vector<FusedGroup> groups =
      homes != nullptr ? fuse_to_plan(analysis, sized, options, examples.largest, devices, config, *homes)
                       : std::vector<FusedGroup>();
  const auto [placement, value, lower_bound] = place_for_all(graph, others, devices, config.strategy, options);
  const std::vector<Stage> stages = cut_into_stages(graph, placement, config.stage_prefix);
  const ExactMemory used = worst_memory(graph, others, devices, placement);
  verify(graph, devices, placement, stages, used.memory);

  Plan plan = describe(graph, devices, placement, stages, used, options.model.costs);
  plan.fingerprint = model;
  plan.groups = std::move(groups);
  plan.strategy = config.strategy;
  plan.time_model = config.time_model;
  plan.objective = {config.objective, value, lower_bound};
  plan.methods = examples.methods;
  plan.examples = examples.outlines;
  plan.move_random_ops = config.move_random_ops;
  plan.sizing = sized.sizing;
  seal(plan);
  return {std::move(plan), std::move(analysis), placement.device};
}

Planned plan_fused_or_not(const std::function<Analysis()>& analyse, const Examples& examples, const Config& config) {
  if (config.fuse && !examples.others.empty()) {
    fail(
        "fuse chooses its groups by one example, and a method has several\n  give one that is the largest in every "
        "dimension");
  }
  const auto try_fused = [&](const Labels& homes) -> std::optional<Planned> {
    try {
      return config.fuse ? std::optional(plan_once(analyse(), examples, config, &homes)) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  };
  if (std::optional<Planned> fused = try_fused({})) {
    return *std::move(fused);
  }
  // A group cannot be cut, and holds all its inputs at once, so the model may fit only with fewer groups or with none.
  Planned plain = plan_once(analyse(), examples, config, nullptr);
  std::optional<Planned> partly = try_fused(plain.labels);
  return partly ? *std::move(partly) : std::move(plain);
}

}  // namespace

void check_config(const Config& config) {
  check_strategy(config.strategy);
  objective_of(config);
  time_model_of(config);
  if (config.strategy != "aot_based" && !(config.node_to_partition.empty() && config.partition_to_devices.empty())) {
    fail("node_to_partition and partition_to_devices mean nothing to {}\n  use the strategy aot_based",
         config.strategy);
  }
  if (!is_identifier(config.stage_prefix + "0")) {
    fail("the stage_prefix '{}' cannot start a function's name\n  use letters, digits and _, with no digit first",
         config.stage_prefix);
  }
  static_cast<void>(Devices(with_devices_listed(config).devices, "cpu", memory_model_of(config), config.in_flight));
}

Planned plan_analysed(const std::function<Analysis()>& analyse, const Examples& examples, const Config& config) {
  const Config listed = with_devices_listed(config);
  Planned planned = plan_fused_or_not(analyse, examples, listed);
  if (config.advise) {
    planned.plan.advice = advise(planned.plan, listed,
                                 [&](const Config& other) { return plan_fused_or_not(analyse, examples, other).plan; });
  }
  return planned;
}

Analysis analyze_methods(const jit::Module& module, const std::vector<std::string>& methods, bool move_random_ops,
                         const std::vector<Plan::Example>& outlines) {
  if (is_split(*module.type())) {
    fail("the module, or a part of it, is already split\n  split the original instead");
  }
  const auto prepare_method = [&](const std::string& name) {
    return with_argument_forms(prepare(module, find_method(module, name).function()), outlines);
  };
  return analyze(c10::fmap(methods, prepare_method), {.move_random_ops = move_random_ops});
}

Planned plan_module(const jit::Module& module, const Inputs& example, const Config& config) {
  return guarded("plan the module", [&] {
    check_config(config);
    const Examples examples = requested_examples(module, example, config);
    return plan_analysed(
        [&] { return analyze_methods(module, examples.methods, config.move_random_ops, examples.outlines); }, examples,
        config);
  });
}

Plan plan(const jit::Module& module, const Inputs& example, const Config& config) {
  return plan_module(module, example, config).plan;
}

}  // namespace cleave
