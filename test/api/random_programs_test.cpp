#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "api/planning.h"
#include "cost/evaluate.h"
#include "cost/lowering.h"
#include "cost/staging.h"
#include "frontend/binding.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

TEST(RandomPrograms, AnyPlacementAndOrderEqualsTheUnsplitModule) {
  for (const unsigned seed : seeds(150)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    EXPECT_NO_THROW({
      const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
      const auto make_split = [&] {
        const Module split = cleave::apply(program.module(), Plan::from_json(plan.to_json()));
        return seed % 3 == 0 ? reloaded(split) : split;
      };
      EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
    });
  }
}

TEST(RandomPrograms, AnyPlacementStaysWithinItsPlanInBothModes) {
  for (const sim::Mode mode : {sim::Mode::kPlain, sim::Mode::kCuda}) {
    const SimMode in_mode(mode);
    for (const unsigned seed : seeds(100)) {
      const RandomProgram program = random_program(seed);
      SCOPED_TRACE("seed " + std::to_string(seed) + (mode == sim::Mode::kCuda ? ", CUDA mode\n" : "\n") +
                   program.source);
      EXPECT_NO_THROW({
        const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
        EXPECT_TRUE(stays_within(program.module(), plan, program.calls[0]));
      });
    }
  }
}

TEST(RandomPrograms, ABranchWithGradientsThatOnlyALaterCallTakesStaysWithinThePlan) {
  constexpr unsigned kSeed = 1907;
  const RandomProgram program = random_program(kSeed);
  const Plan plan = scattered_plan(program.module(), program.calls[0], 3, kSeed);
  EXPECT_TRUE(stays_within(program.module(), plan, program.calls[0])) << program.source;
}

TEST(RandomPrograms, EarlySendsOnAsynchronousDevicesChangeNoResult) {
  const SimMode in_mode(sim::Mode::kCuda);
  for (const unsigned seed : seeds(40)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
    const auto make_split = [&] { return cleave::apply(program.module(), Plan::from_json(plan.to_json())); };
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
  }
}

TEST(RandomPrograms, WeightsAwayFromTheirReadersChangeNoResult) {
  for (const unsigned seed : seeds(40)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
    const auto make_split = [&] {
      const Module module = program.module();
      Analysis analysis = analyze_as_planned(module, plan);
      Layout layout = layout_of(plan, analysis, /*needs_devices=*/true);
      for (const WeightId id : layout.placement.home.ids()) {
        DeviceId& home = layout.placement.home[id];
        if (home != kNone<DeviceId> && !analysis.graph.weights[id].needs_original) {
          home = static_cast<DeviceId>((index(home) + 1) % 3);
        }
      }
      return rewrite(module, std::move(analysis), layout, Relocation::kCopy);
    };
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
  }
}

TEST(RandomPrograms, CappedDevicesHoldTheirSplitAndTheCallerIsUntouched) {
  for (const unsigned seed : seeds(150)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const std::string code = module.get_method("forward").graph()->toString();
    const c10::IValue example = deep_copy(c10::ivalue::Tuple::create(program.calls[0]));
    const Inputs inputs = example.toTupleRef().elements().vec();
    const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();

    Config config =
        on_sims(3, std::max<std::int64_t>(plan(module, inputs, on_sims(1)).devices[0].peak_bytes * 7 / 10, 1));
    config.devices.push_back(device("cpu"));
    const Plan capped = plan(module, inputs, config);
    const auto make_split = [&] { return cleave::apply(module, capped); };
    make_split();
    EXPECT_TRUE(same(generator, at::detail::getDefaultCPUGenerator().get_state()));
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
    EXPECT_TRUE(stays_within(module, capped, inputs));

    EXPECT_TRUE(same(program.module()._ivalue(), module._ivalue()));
    EXPECT_TRUE(same(c10::ivalue::Tuple::create(program.calls[0]), example));
    EXPECT_EQ(module.get_method("forward").graph()->toString(), code);
  }
}

TEST(RandomPrograms, TheMemoryThatBoundsCountOnIsNeverAboveTheTrueMemory) {
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const Analysis analysis = analyze_methods(module, {"forward"});
    const TaskGraph graph = size_values(analysis, {bind_example(module, "forward", program.calls[0])}).graph;
    const Devices devices(on_sims(3).devices, "cpu", seed % 2 == 0 ? MemoryModel::kPeak : MemoryModel::kAdditive);
    const Lowering lowering(graph, devices, {});
    std::mt19937 random(seed);
    NodeLabels labels;
    for (const NodeId node : lowering.problem.nodes.ids()) {
      const auto device = static_cast<DeviceId>(random() % 3);
      labels.add(lowering.problem.allows(node, device) ? device : devices.caller());
    }
    const Solution solution = stages_for(lowering.problem, labels);
    EXPECT_TRUE(fits(memory_of(lowering.problem, solution, &Problem::Node::least), lowering.true_memory(solution)));
  }
}

TEST(RandomPrograms, EveryStrategyAndObjectiveEqualsTheUnsplitModuleOrRefuses) {
  constexpr std::array kStrategies{"auto", "size_based", "cost_aware", "kl_based", "auto"};
  int split_up = 0;
  for (const unsigned seed : seeds(150)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const Inputs inputs = deep_copy(c10::ivalue::Tuple::create(program.calls[0])).toTupleRef().elements().vec();
    const std::int64_t whole = plan(module, inputs, on_sims(1)).devices[0].peak_bytes;
    Config config = on_sims(3, std::max<std::int64_t>(whole * 9 / 10, 1));
    config.strategy = kStrategies[seed % kStrategies.size()];
    config.objective = seed % 2 == 0 ? "latency" : "throughput";
    config.time_model = seed % 7 == 0 ? "dataflow" : "stages";
    config.saturate_host = seed % 4 == 0;
    config.devices.push_back(device("cpu"));
    for (Device& each : config.devices) {  // Slow devices that overlap make it worth reordering.
      each.bandwidth = 1e3;
      each.asynchronous = seed % 3 > 0;
    }
    Plan planned;
    try {
      planned = plan(module, inputs, config);
    } catch (const Error& error) {
      EXPECT_NE(config.strategy, "auto") << error.what();
      EXPECT_NE(std::string(error.what()).find("use the strategy auto"), std::string::npos) << error.what();
      continue;
    }
    split_up += planned.stages.size() > 1 ? 1 : 0;
    EXPECT_LE(planned.objective.lower_bound, planned.objective.value);
    const auto make_split = [&] { return cleave::apply(program.module(), Plan::from_json(planned.to_json())); };
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
    EXPECT_TRUE(stays_within(module, planned, inputs)) << planned.to_json();
  }
  EXPECT_GT(split_up, 75);
}

}  // namespace
}  // namespace cleave::test
