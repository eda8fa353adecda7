#include <cleave/sim.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/testing/file_check.h>

#include "helpers/errors.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

namespace jit = torch::jit;

std::shared_ptr<jit::Graph> two_products() {
  auto graph = std::make_shared<jit::Graph>();
  jit::parseIR(R"(
graph(%x : Float(64, 64, strides=[64, 1], device=cpu), %a : Float(64, 64, strides=[64, 1], device=cpu),
      %b : Float(64, 256, strides=[256, 1], device=cpu)):
  %h : Tensor = aten::mm(%x, %a)
  %y : Tensor = aten::mm(%h, %b)
  return (%h, %y))",
               graph.get());
  return graph;
}

TEST(SplitGraph, SizesABareGraphFromItsTypes) {
  std::shared_ptr<jit::Graph> graph = two_products();
  jit::CompilationUnit unit;
  const Config config{.devices = {device("sim:0", "48KiB"), device("cpu")}, .pin = {{"aten::mm", "sim:0"}}};
  const Plan made = split_graph(graph, {}, config, unit);
  EXPECT_EQ(made.devices[0].peak_bytes, 3 * 64 * 64 * 4);
  jit::testing::FileCheck().check_count("prim::CallFunction", 2, true)->check_not("aten::mm")->run(*graph);

  const at::Tensor x = normal({64, 64}, 1);
  const at::Tensor a = normal({64, 64}, 2);
  const at::Tensor b = normal({64, 256}, 3);
  jit::GraphExecutor executor(graph, "split");
  for (int call = 0; call < 3; ++call) {
    jit::Stack stack{x, a, b};
    executor.run(stack);
    EXPECT_TRUE(same(c10::ivalue::Tuple::create(x.mm(a), x.mm(a).mm(b)), c10::ivalue::Tuple::create(stack)));
  }
  EXPECT_TRUE(fails_with([&] { split_graph(graph, {x, a, b}, on_sims(1), unit); }, {"already split"}));
}

TEST(SplitGraph, LeavesTheGraphWholeWhenItFails) {
  std::shared_ptr<jit::Graph> graph = two_products();
  jit::CompilationUnit unit;
  EXPECT_TRUE(fails_with([&] { split_graph(graph, {}, on_sims(1, 10), unit); }, {"does not fit"}));
  EXPECT_TRUE(fails_with([&] { split_graph(graph, {normal({1})}, on_sims(1), unit); }, {"3 inputs"}));
  EXPECT_EQ(graph->toString(), two_products()->toString());
}

TEST(RegisteredPass, RandomProgramsEqualTheUnsplitModule) {
  sim::reset_peaks();
  for (const unsigned seed : seeds(60)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module original = program.module();
    const Module wrapped = program.module();
    // A module that is warm before the guard stays whole, so it can be the oracle.
    const Module oracle = program.module();
    ASSERT_TRUE(behaves_alike(original, oracle, program.calls));
    for (const auto& [name, value] : oracle.named_attributes()) {
      Module(wrapped).setattr(name, deep_copy(value));
    }

    Config config = on_sims(2, 160);
    config.devices.push_back(device("cpu"));
    config.strict = true;
    const PassGuard guard = register_pass(config);
    EXPECT_TRUE(behaves_alike(oracle, wrapped, program.calls));
  }
  EXPECT_GT(sim::peak_bytes(1), 0);
}

}  // namespace
}  // namespace cleave::test
