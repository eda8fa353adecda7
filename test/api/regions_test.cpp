// `auto` inside branches and loops, against brute force over real programs.
#include <fmt/format.h>

#include <random>

#include "api/planning.h"
#include "cost/bounds/bounds.h"
#include "frontend/binding.h"
#include "helpers/modules.h"
#include "helpers/problems.h"
#include "helpers/random_program.h"
#include "planner/planner.h"
#include "support/fail.h"

namespace cleave::test {
namespace {

/// Up to six operators, some of them in a loop, in a branch or in both. Two products may share a weight.
Module small_program(std::mt19937& random) {
  std::string source = "def forward(self, x):\n  y = x\n";
  std::string indent = "  ";
  for (std::size_t left = 3 + (random() % 4); left > 0; --left) {
    if (indent.size() < 6 && random() % 3 == 0) {
      source += indent + (random() % 2 == 0 ? "for _ in range(3):\n" : "if x.size(0) > 1:\n");
      indent += "  ";
    }
    const std::string product = fmt::format("x = torch.mm(x, self.w{})", random() % 3);
    source += indent + std::array<std::string, 5>{product, product, product, "x = x + y", "y = x.relu()"}[random() % 5];
    source += '\n';
    if (indent.size() > 2 && random() % 3 == 0) {
      indent.resize(indent.size() - 2);
    }
  }
  return script(source + "  return x, y\n",
                {{"w0", normal({64, 64}, 1)}, {"w1", normal({64, 64}, 2)}, {"w2", normal({64, 64}, 3)}});
}

/// The least value of any devices for the operators, in program order, by the exact memory.
Seconds best_by_brute_force(const Lowering& lowering) {
  const Problem& problem = lowering.problem;
  const std::vector<NodeId> order(problem.nodes.ids().begin(), problem.nodes.ids().end());
  Seconds best = kForever;
  NodeLabels labels(order.size());
  for_each_choice(labels, lowering.devices.offered_names().size(), [&] {
    const Solution solution = stages_along(order, labels);
    if (const Seconds value = value_of(problem, solution);
        value < best && obeys_rules(problem, solution) && fits(lowering.true_memory(solution), problem.capacities())) {
      best = value;
    }
  });
  return best;
}

TEST(Regions, NoBoundIsAboveBruteForceAndAutoReachesIt) {
  int solvable = 0;
  for (const unsigned seed : seeds(100)) {
    std::mt19937 random(seed);
    const Module module = small_program(random);
    const Inputs example{normal({static_cast<std::int64_t>(2 + (random() % 30)), 64})};
    Analysis analysis = analyze_methods(module, {"forward"});
    const Model model = build_model(analysis, bind_examples(module, {{"forward", example}}));
    for (unsigned variant = 0; variant < 12; ++variant) {
      SCOPED_TRACE(fmt::format("seed {}, variant {}", seed, variant));
      PlanOptions options{.objective = variant % 2 == 0 ? "latency" : "throughput"};
      for (unsigned i = 0; i < 3; ++i) {
        const bool is_host = i == 2 && variant % 3 > 0;
        Device& added = options.devices.emplace_back(
            is_host ? device("cpu")
                    : device(fmt::format("sim:{}", i), static_cast<Bytes>(17'000 + (random() % 45'000))));
        added.flops = 1e9 / static_cast<double>(is_host ? 9 : 1 + (random() % 2));
        added.asynchronous = !is_host && variant % 4 == 0;
      }
      const PlanRequest request = resolve(model, options);
      const Lowering lowering(request.model.graph, request.devices, request.options.model);
      const Seconds optimum = best_by_brute_force(lowering);
      if (optimum < kForever) {
        ++solvable;
        ASSERT_LE(std::max(quick_bound(lowering.problem), thorough_bound(lowering.problem, kForever)),
                  optimum * (1 + 1e-9));
        const Plan made = plan(request);
        ASSERT_LE(made.objective.lower_bound, optimum * (1 + 1e-9));
        EXPECT_LE(made.objective.value, optimum * (1 + 1e-9));
      }
    }
  }
  EXPECT_GT(solvable, 600);
}

/// Four products of 16 KiB of weights each, after `head`.
Module layers_under(const std::string& head) {
  std::vector<std::pair<std::string, c10::IValue>> weights;
  std::string source = "def forward(self, x):\n  " + head + "\n";
  for (int i = 0; i < 4; ++i) {
    weights.emplace_back(fmt::format("w{}", i), normal({64, 64}, i).div(8));
    source += fmt::format("    x = torch.mm(x, self.w{})\n", i);
  }
  return script(source + "  return x\n", weights);
}

TEST(Regions, AreCutWhereTheirWeightsDoNotFitOneDevice) {
  for (const char* head : {"if x.size(0) > 1:", "for _ in range(5):", "if x.size(0) == 1:\n    return x\n  else:"}) {
    SCOPED_TRACE(head);
    const Module module = layers_under(head);
    const Inputs example{normal({2, 64})};
    const Plan made = plan(module, example, on_sims(2, 36 << 10));
    EXPECT_EQ(made.devices[0].weight_bytes, 32 << 10);
    EXPECT_EQ(made.devices[1].weight_bytes, 32 << 10);
    EXPECT_TRUE(stays_within(module, made, example));
    EXPECT_TRUE(behaves_alike(module, cleave::apply(module, made), {example, {normal({1, 64})}}));
  }
}

TEST(Regions, ALoopsTimesAndTransfersCountEachTrip) {
  // A trip has four products, and two transfers of 512 bytes. The last trip's second goes to the caller, as does one
  // more before the first.
  const Seconds product = 5e-6 + ((16384 + 512 + 512) / 5e11);
  const Seconds transfer = 1e-5 + (512 / 1.2e10);
  const Plan made = plan(layers_under("for _ in range(5):"), {normal({2, 64})}, on_sims(2, 36 << 10));
  EXPECT_NEAR(made.objective.value, (5 * ((4 * product) + (2 * transfer))) + transfer, 1e-9);
}

TEST(Regions, AreCutForThroughput) {
  Config config = on_sims(2);
  config.objective = "throughput";
  for (Device& each : config.devices) {
    each.flops = 1e6;
  }
  const Plan made = plan(layers_under("if x.size(0) > 1:"), {normal({2, 64})}, config);
  EXPECT_NEAR(made.objective.value, 2 * (2 * 2 * 64 * 64) / 1e6, 1e-3);
}

TEST(Costs, ALookupIsChargedForItsRowsAndNotForItsTable) {
  // 8 indices of 8 bytes, and 8 rows of 256 bytes that are read and written. The rate is a byte a second.
  const Module module =
      script("def forward(self, i):\n  return torch.embedding(self.table, i)", {{"table", normal({5000, 64})}});
  Config config = on_sims(1);
  config.devices[0].bandwidth = 1;
  EXPECT_NEAR(plan(module, {normal({8}).abs().to(at::kLong)}, config).nodes[0].time, 64 + (2 * 8 * 256), 1e-3);
}

}  // namespace
}  // namespace cleave::test
