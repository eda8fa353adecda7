#include <c10/util/env.h>

#include "frontend/machine.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

/// Runs on $CLEAVE_TEST_DEVICE, by default cuda:0. A simulated device there checks the tests themselves.
class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    if (!is_present(gpu)) {
      GTEST_SKIP() << "this machine has no " << gpu;
    }
    if (gpu.is_privateuseone()) {
      set_simulated_memory(gpu, 1 << 30);
    }
  }

  void TearDown() override {
    if (gpu.is_privateuseone()) {
      set_simulated_memory(gpu, std::nullopt);
    }
  }

  std::string name = c10::utils::get_env("CLEAVE_TEST_DEVICE").value_or("cuda:0");
  c10::Device gpu = to_torch_device(name);
};

TEST_F(Cuda, ReportsItsMemory) {
  EXPECT_GT(reported_memory(gpu).value_or(0), 1 << 20);
}

TEST_F(Cuda, GetsAReserveUnlessOneIsGiven) {
  const Module module = script("def forward(self, x: Tensor):\n  return x + 1\n");
  EXPECT_EQ(plan(module, {normal({2})}, {.devices = {device(name)}}).devices[0].reserve > 0, gpu.is_cuda());
  EXPECT_EQ(plan(module, {normal({2})}, {.devices = {{.device = name, .reserve = 0}}}).devices[0].reserve, 0);
}

TEST_F(Cuda, HoldsItsShareAndTheHostTheRest) {
  const Module module = script("def forward(self, x: Tensor):\n  return torch.tanh(x * self.a) * self.b\n",
                               {{"a", normal({1 << 20}, 1)}, {"b", normal({1 << 20}, 2)}});
  const Module result = split(module, {normal({1 << 20})},
                              {.devices = {{.device = name, .memory = 13 << 20, .segments = false}, device("cpu")}});
  EXPECT_EQ(result.attr("a").toTensor().device(), gpu);
  EXPECT_TRUE(result.attr("b").toTensor().is_cpu());
  c10::getDeviceAllocator(gpu.type())->resetPeakStats(gpu.index());
  EXPECT_TRUE(behaves_alike(module, result, {{normal({1 << 20})}}));
  EXPECT_LE(peak_on(gpu).value_or(0), plan_of(result).value_or(Plan()).devices.at(0).peak_bytes);
}

TEST_F(Cuda, RunsRandomProgramsAsTheHostDoes) {
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    Plan plan = scattered_plan(program.module(), program.calls[0], 2, seed);
    plan.devices[0].device = name;
    plan.devices[1].device = "cpu";
    plan = revise(program.module(), plan, program.calls[0]);
    EXPECT_TRUE(behaves_alike(program.module(), cleave::apply(program.module(), plan), program.calls));
  }
}

TEST_F(Cuda, APipelineKeepsOrderBetweenItsStreams) {
  const Module module = script("def forward(self, x: Tensor):\n  return torch.tanh(x.mm(self.a)).mm(self.a) + 1\n",
                               {{"a", normal({1024, 1024}, 1).div(32)}});
  const Config config{.devices = {device(name), device("cpu")},
                      .pin = {{"aten::mm", name}, {"aten::tanh", "cpu"}, {"aten::mm#2", name}}};
  Pipeline pipeline(split(module, {normal({1024, 1024})}, config));
  std::vector<std::future<c10::IValue>> futures(20);
  for (int i = 0; i < std::ssize(futures); ++i) {
    futures[i] = pipeline.submit({normal({1024, 1024}, i).to(i % 2 == 0 ? gpu : c10::kCPU)});
  }
  for (int i = 0; i < std::ssize(futures); ++i) {
    const at::Tensor expected = module.get_method("forward")({normal({1024, 1024}, i)}).toTensor();
    EXPECT_TRUE(futures[i].get().toTensor().cpu().allclose(expected, 1e-3, 1e-3)) << i;
  }
}

}  // namespace
}  // namespace cleave::test
