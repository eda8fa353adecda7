#include <iostream>
#include <random>

#include "api/planning.h"
#include "helpers/errors.h"
#include "helpers/operator_watch.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

using Names = std::vector<std::string>;

Config lacking(Names ops, const std::string& strategy = "capability") {
  return {.devices = {{.device = "sim:0", .unsupported_ops = std::move(ops)}, device("cpu")},
          .strategy = strategy,
          .allows_single_node_partition = true};
}

Names nodes_on(const Plan& plan, const std::string& device) {
  Names nodes;
  for (const Plan::Stage& stage : plan.stages) {
    if (stage.device == device) {
      nodes.insert(nodes.end(), stage.nodes.begin(), stage.nodes.end());
    }
  }
  return nodes;
}

std::string reason_of(const Plan& plan, const std::string& node) {
  for (const Plan::Reason& reason : plan.reasons) {
    if (std::ranges::count(reason.nodes, node) > 0) {
      return reason.why;
    }
  }
  return "";
}

/// first, then second, then exp. Each part is a sine and a cosine.
Module two_parts() {
  Module module = script("");
  for (const char* name : {"first", "second"}) {
    module.register_module(name, script("def forward(self, x: Tensor):\n  return torch.cos(torch.sin(x))\n"));
  }
  module.define("def forward(self, x: Tensor):\n  return torch.exp(self.second.forward(self.first.forward(x)))\n");
  return module;
}

TEST(Support, RandomProgramsEqualTheUnsplitModuleAndAvoidWhatIsUnsupported) {
  for (const unsigned seed : seeds(200)) {
    const RandomProgram program = random_program(seed);
    if (!program.runs()) {
      std::cout << "seed " << seed << " is left out: LibTorch itself fails on it\n";
      continue;
    }
    std::mt19937 random(seed);
    Config config = lacking({}, seed % 5 == 0 ? "auto" : "capability");
    config.devices.insert(config.devices.begin() + 1, random() % 2, device("sim:1"));
    config.allows_single_node_partition = random() % 3 != 0;
    config.remove_bookend_non_compute_ops = random() % 3 == 0;
    for (const Task& task : analyze_methods(program.module(), {"forward"}).graph.tasks) {
      for (std::size_t i = 0; i + 1 < config.devices.size(); ++i) {
        if (task.kind == TaskKind::kCompute && task.op != "aten::to" && random() % 5 == 0) {  // Transfers are `to`.
          config.devices[i].unsupported_ops.push_back(task.op);
        }
      }
    }
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    EXPECT_NO_THROW({
      const Plan made = plan(program.module(), program.calls[0], config);
      const OperatorWatch watch;
      EXPECT_TRUE(behaves_alike([&] { return program.module(); }, [&] { return cleave::apply(program.module(), made); },
                                program.calls));
      const bool has_backward = program.source.find("requires_grad_") != std::string::npos;  // It needs no support.
      for (const std::string& op : config.devices[0].unsupported_ops) {
        EXPECT_TRUE(has_backward || !OperatorWatch::counts().contains(op)) << op;
      }
    });
  }
}

TEST(Support, OneOperatorLeavesALoopAndItsWeightsAreSentOnce) {
  const Module module = script(R"(
def forward(self, x: Tensor, scale: Tensor, steps: int):
  for step in range(steps):
    x = torch.tanh(x @ self.w) * scale
    if step % 2 == 0:
      x = torch.erf(x) + self.w[0]
  return x
)",
                               {{"w", normal({4, 4})}});
  for (const char* strategy : {"capability", "auto"}) {
    const Inputs example{normal({4}), normal({4}, 1), 10};
    const Plan made = plan(module, example, lacking({"erf"}, strategy));
    EXPECT_EQ(nodes_on(made, "cpu"), Names{"aten::erf"});
    EXPECT_EQ(made.devices[0].weight_bytes, 64);
    Module result = cleave::apply(module, made);
    EXPECT_TRUE(behaves_alike(module, result, {example, {normal({4}), normal({4}), 0}}));

    const OperatorWatch watch;
    result.forward(example);
    EXPECT_EQ(OperatorWatch::counts().at("aten::matmul"), 10);
    EXPECT_FALSE(OperatorWatch::counts().contains("aten::erf"));
    // `scale` once, `x` at each trip, which moves nothing after the first, five round trips, and the result.
    EXPECT_EQ(OperatorWatch::counts().at("aten::to"), 1 + 10 + (2 * 5) + 1);
  }
}

TEST(Support, AViewOfAWeightIsNotSentOnEachTrip) {
  const Module module = script(R"(
def forward(self, x: Tensor, steps: int):
  for step in range(steps):
    x = torch.mm(torch.tanh(x), self.w.t())
  return x
)",
                               {{"w", normal({64, 64})}});
  const Inputs example{normal({1, 64}), 10};
  const auto bytes_of_views = [&](const char* op) {
    const Plan made = plan(module, example, lacking({op}));
    EXPECT_TRUE(behaves_alike(module, cleave::apply(module, made), {example, {normal({1, 64}), 0}}));
    std::int64_t bytes = 0;
    for (const Plan::Transfer& transfer : made.transfers) {
      bytes += transfer.value == "aten::t" ? transfer.bytes : 0;
    }
    return bytes;
  };
  EXPECT_EQ(bytes_of_views("mm"), 0);
  EXPECT_EQ(bytes_of_views("t"), 64 * 64 * 4);  // The view can only be made on the host.
}

TEST(Support, AnUnpackStaysWithItsProducer) {
  const Module module = script(R"(
def forward(self, x: Tensor):
  left, right = torch.tanh(x).chunk(2)
  return torch.erf(left), torch.erf(right)
)");
  EXPECT_EQ(nodes_on(plan(module, {normal({4})}, lacking({"erf"})), "sim:0"),
            (Names{"aten::tanh", "aten::chunk", "prim::ListUnpack"}));
}

TEST(Support, RulesSeeDtypesRanksAndSizes) {
  const Module module = script(R"(
def forward(self, x: Tensor):
  return torch.sin(x), torch.cos(x.double()), torch.exp(x[None, None]), x.repeat(100)
)");
  const auto refused = [&](Device first) {
    first.device = "sim:0";
    Config config = lacking({});
    config.devices[0] = std::move(first);
    Names nodes = nodes_on(plan(module, {normal({4})}, config), "cpu");
    std::erase(nodes, "prim::TupleConstruct");
    return nodes;
  };
  EXPECT_EQ(refused({.device = {}, .dtypes = Names{"float32"}}), (Names{"aten::to", "aten::cos"}));
  EXPECT_EQ(refused({.device = {}, .max_dims = 2}), (Names{"aten::unsqueeze#2", "aten::exp"}));
  EXPECT_EQ(refused({.device = {}, .max_tensor_bytes = 1599}), Names{"aten::repeat"});
  EXPECT_EQ(refused({.device = {}, .supports = negate(op_is("sin"))}), Names{"aten::sin"});
  EXPECT_EQ(refused({.device = {}, .supported_ops = Names{"aten::[a-t]*"}}),
            (Names{"aten::unsqueeze", "aten::unsqueeze#2"}));
}

TEST(Support, PinsAndKeepTogetherHoldUnderEveryStrategyAndAreRecorded) {
  for (const char* strategy : {"capability", "auto"}) {
    Config config = lacking({"exp"}, strategy);
    config.pin = {{"first", "cpu"}, {"first/aten::sin", "sim:0"}};
    config.stage_prefix = "part";
    const Plan pinned = plan(two_parts(), {normal({4})}, config);
    EXPECT_EQ(nodes_on(pinned, "cpu"), (Names{"first/aten::cos", "aten::exp"}));
    EXPECT_EQ(pinned.stages[1].name, "part1");
    EXPECT_EQ(reason_of(pinned, "first/aten::cos"), "is pinned to cpu, by the pin on first");
    EXPECT_EQ(reason_of(pinned, "aten::exp"), "is not supported on sim:0, by its unsupported_ops");

    config.pin = {{"second/aten::cos", "cpu"}};
    config.keep_together = {"second"};
    const Plan kept = plan(two_parts(), {normal({4})}, config);
    EXPECT_EQ(nodes_on(kept, "sim:0"), (Names{"first/aten::sin", "first/aten::cos"}));
    EXPECT_TRUE(reason_of(kept, "second/aten::sin").starts_with("stays with second/aten::cos"));
  }
}

TEST(Support, AConflictNamesBothConstraints) {
  const auto planning = [](const Config& config) { return [config] { plan(two_parts(), {normal({4})}, config); }; };
  Config config = lacking({"cos"});
  config.pin = {{"first", "sim:0"}};
  EXPECT_TRUE(fails_with(planning(config), {"first/aten::cos is pinned to sim:0", "not supported on sim:0"}));
  config.pin = {{"first/aten::sin", "sim:0"}};
  config.keep_together = {"first"};
  EXPECT_TRUE(
      fails_with(planning(config), {"aten::sin is pinned", "aten::cos is not supported", "keep_together has first"}));
  config = lacking({"cos", "exp"});
  config.require_full_support = true;
  EXPECT_TRUE(fails_with(planning(config), {"aten::cos (2 nodes), aten::exp (1 node)"}));
  config = lacking({"exp"});
  config.devices.pop_back();
  EXPECT_TRUE(fails_with(planning(config), {"no device is left for aten::exp", "such as cpu"}));
}

TEST(Support, AWrongNameGetsTheNearest) {
  const auto planning = [](const Config& config) { return [config] { plan(two_parts(), {normal({4})}, config); }; };
  EXPECT_TRUE(fails_with(planning(lacking({"aten::nonzeor"})), {"no operator", "aten::nonzero"}));
  EXPECT_TRUE(fails_with(planning(lacking({"add.Tensr"})), {"aten::add.Tensor"}));
  EXPECT_NO_THROW(planning(lacking({"aten::nonzero", "fft_*"}))());
  Config config = lacking({});
  config.pin = {{"frist", "cpu"}};
  EXPECT_TRUE(fails_with(planning(config), {"'frist'", "nearest are: first"}));
}

}  // namespace
}  // namespace cleave::test
