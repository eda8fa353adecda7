#include "helpers/errors.h"
#include "helpers/random_program.h"
#include "ir/inline_calls.h"

namespace cleave::test {
namespace {

constexpr std::int64_t kTensor = std::int64_t{64} * 64 * 4;

/// Between two products, four operators that hold a, a + 1, exp(a) and the product of those two at once.
Module fusable_chain() {
  return script(R"(
def forward(self, x):
  a = x.mm(self.weight)
  return (torch.exp(a) * (a + 1) - a).mm(self.weight)
)",
                {{"weight", normal({64, 64}, 1).div(8)}});
}

Inputs example() {
  return {normal({64, 64})};
}

Config fusing(std::vector<Device> devices) {
  return {.devices = std::move(devices), .fuse = true, .fuse_exact = true};
}

std::vector<std::string> members_of(const Plan& plan) {
  return plan.groups.size() == 1 ? plan.groups[0].nodes : std::vector<std::string>();
}

TEST(FusedSplit, OnTheHostAGroupIsOneNodeWithLessMemoryAndTime) {
  const Plan plain = plan(fusable_chain(), example(), {.devices = {device("cpu")}});
  const Plan fused = plan(fusable_chain(), example(), fusing({device("cpu")}));
  EXPECT_EQ(fused.stages.at(0).nodes, (std::vector<std::string>{"aten::mm", "cleave::fused", "aten::mm#2"}));
  // The weight and the input, and then four tensors, or the group's input and its result.
  EXPECT_EQ(plain.devices[0].peak_bytes, 6 * kTensor);
  EXPECT_EQ(fused.devices[0].peak_bytes, 4 * kTensor);
  // exp, add, mul and sub move 2, 2, 3 and 3 tensors, and the group moves 2, at the nominal 2e10 bytes a second.
  // Three calls of 2 us are saved too.
  EXPECT_NEAR(plain.objective.value - fused.objective.value, (8 * kTensor / 2e10) + 6e-6, 1e-12);

  const Module result = reloaded(cleave::apply(fusable_chain(), Plan::from_json(fused.to_json())));
  EXPECT_EQ(groups_of(result), fused.groups);
  EXPECT_TRUE(behaves_alike(fusable_chain(), result, {example(), {normal({3, 64})}}));
  EXPECT_NO_THROW(plan(fusable_chain(), example(), fusing({device("cpu", 4 * kTensor)})));
}

TEST(FusedSplit, ElsewhereItNeedsWhatItsOperatorsNeed) {
  const Plan plain = plan(fusable_chain(), example(), {.devices = {device("sim:0")}});
  const Plan fused = plan(fusable_chain(), example(), fusing({device("sim:0")}));
  EXPECT_EQ(members_of(fused).size(), 4);
  EXPECT_EQ(fused.devices[0].peak_bytes, plain.devices[0].peak_bytes);
  EXPECT_NEAR(fused.objective.value, plain.objective.value, 1e-12);
  EXPECT_TRUE(stays_within(fusable_chain(), fused, example()));
}

TEST(FusedSplit, AConfigSpeaksOfTheOriginalNodes) {
  Config config = fusing({device("sim:0"), device("cpu")});
  config.devices[0].unsupported_ops = {"aten::exp"};
  EXPECT_EQ(members_of(plan(fusable_chain(), example(), config)),
            (std::vector<std::string>{"aten::add", "aten::mul", "aten::sub"}));

  config = fusing({device("sim:0"), device("sim:1")});
  config.pin = {{"aten::mul", "sim:1"}, {"aten::sub", "sim:1"}, {"aten::mm", "sim:0"}};
  const Plan pinned = plan(fusable_chain(), example(), config);
  EXPECT_EQ(members_of(pinned), (std::vector<std::string>{"aten::mul", "aten::sub"}));
  for (const Plan::Stage& stage : pinned.stages) {
    EXPECT_TRUE(std::ranges::count(stage.nodes, "cleave::fused") == 0 || stage.device == "sim:1");
  }
  EXPECT_TRUE(behaves_alike(fusable_chain(), cleave::apply(fusable_chain(), pinned), {example()}));

  config = fusing({device("cpu")});
  config.devices[0].times = {{"aten::mm", 1},  {"aten::mm#2", 1}, {"aten::exp", 2},
                             {"aten::add", 2}, {"aten::mul", 3},  {"aten::sub", 3}};
  // The group gets the share of its operators' 10 s that the roofline gives it.
  const double share = (2e-6 + (2 * kTensor / 2e10)) / (8e-6 + (10 * kTensor / 2e10));
  EXPECT_NEAR(plan(fusable_chain(), example(), config).objective.value, 1 + 1 + (10 * share), 1e-9);
}

TEST(FusedSplit, AModelThatFitsOnlyWithFewerGroupsGetsFewer) {
  const Module module = script("def forward(self, x):\n  return ((x * self.a + 1) * self.b + 1) * self.c + 1",
                               {{"a", normal({64, 64}, 1)}, {"b", normal({64, 64}, 2)}, {"c", normal({64, 64}, 3)}});
  // As one group it takes three weights, the input and the result.
  const std::int64_t limit = (5 * kTensor) - 1;
  const Plan on_hosts = plan(module, example(), fusing({{"cpu", "a", limit}, {"cpu", "b", limit}}));
  EXPECT_GE(on_hosts.groups.size(), 1);
  EXPECT_TRUE(behaves_alike(module, cleave::apply(module, on_hosts), {example()}));
  EXPECT_TRUE(plan(module, example(), fusing({device("sim:0", limit), device("sim:1", limit)})).groups.empty());
}

TEST(FusedSplit, AnEditedGroupThatCannotBeOneNodeIsRefused) {
  Plan edited = plan(fusable_chain(), example(), fusing({device("cpu")}));
  edited.groups.at(0).nodes.emplace_back("aten::mm#2");
  EXPECT_TRUE(fails_with([&] { cleave::apply(fusable_chain(), edited); }, {"cleave::fused", "plan again"}));
}

TEST(FusedSplit, RandomProgramsEqualTheOriginalAndStayWithinTheirPlans) {
  std::size_t groups = 0;
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed, /*fuse=*/true);
    groups += plan.groups.size();
    const auto make_split = [&] { return reloaded(cleave::apply(program.module(), plan)); };
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
    EXPECT_TRUE(stays_within(program.module(), plan, program.calls[0]));
  }
  EXPECT_GT(groups, 10);
}

TEST(FusedSplit, SplittingAtOnceGivesTheCodeOfPlanningAndApplying) {
  std::size_t groups = 0;
  for (const unsigned seed : seeds(60)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Inputs& example = program.calls[0];
    Config config = on_sims(2, 1 + (plan(program.module(), example, on_sims(1)).devices[0].peak_bytes / 2));
    config.devices.push_back(device("cpu"));
    config.fuse = seed % 4 > 0;
    const Plan planned = plan(program.module(), example, config);
    groups += planned.groups.size();
    const auto code_of = [](const Module& module) {
      const auto graph = inline_calls(*module.get_method("forward").graph(), {}).graph;
      return c10::fmap(all_nodes(*graph),
                       [](const jit::Node* node) { return std::string(node->kind().toQualString()); });
    };
    const auto make_split = [&] { return split(program.module(), example, config); };
    EXPECT_EQ(code_of(make_split()), code_of(cleave::apply(program.module(), planned)));
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
  }
  EXPECT_GT(groups, 5);
}

}  // namespace
}  // namespace cleave::test
