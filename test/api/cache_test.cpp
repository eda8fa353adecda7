#include <ATen/core/grad_mode.h>
#include <cleave/cleave.h>
#include <cleave/sim.h>

#include "helpers/modules.h"

namespace cleave::test {
namespace {

constexpr std::int64_t kWidth = 64;
constexpr std::int64_t kSteps = 40;
constexpr std::int64_t kCachedTensor = kSteps * kWidth * 4;

/// Three layers that each add a row to their part of the state. `take` is the code that gives a, b and c their parts.
Module layers_with_state(const std::string& take, const std::string& after_layers) {
  return script(R"(
def forward(self, x: Tensor, state: List[Tensor]):
  )" + take + R"(
  a = torch.cat([a, x.sin()])
  b = torch.cat([b, a.mean(0, True)])
  c = torch.cat([c, b.mean(0, True)])
  return c.mean(0, True))" +
                after_layers + R"(, [a, b, c]
)");
}

Inputs call_with(std::int64_t rows) {
  return {normal({1, kWidth}),
          std::vector{normal({rows, kWidth}, 1), normal({rows, kWidth}, 2), normal({rows, kWidth}, 3)}};
}

/// Runs a module on its own state, which it is given each time, and returns its last result.
c10::IValue run_steps(Module module) {
  const at::NoGradGuard no_grad;
  c10::IValue state = call_with(0)[1];
  c10::IValue last;
  for (std::int64_t step = 0; step < kSteps; ++step) {
    Inputs arguments{normal({1, kWidth}, static_cast<int>(step)), c10::IValue()};
    arguments[1] = std::exchange(state, c10::IValue());
    const c10::IValue result = module.forward(std::move(arguments));
    last = result.toTupleRef().elements()[0];
    state = result.toTupleRef().elements()[1];
  }
  return last;
}

/// The planned peak in whole tensors of the cache, after checking the results and the measured peak.
std::int64_t tensors_at_peak(const Module& module, bool donate) {
  Config config = on_sims(1);
  config.cache = {{"state", 1}};
  config.donate = donate;
  const Plan planned = plan(module, call_with(kSteps - 1), config);
  const std::int64_t before = sim::allocated_bytes(0);
  sim::reset_peaks();
  EXPECT_TRUE(same(run_steps(module), run_steps(cleave::apply(module, planned))));
  EXPECT_LE(sim::peak_bytes(0) - before, planned.devices[0].peak_bytes);
  EXPECT_EQ(planned.devices[0].cache_bytes, 3 * kCachedTensor);
  return planned.devices[0].peak_bytes / kCachedTensor;
}

TEST(Cache, ADonatedOneIsReplacedTensorByTensor) {
  const Module module = layers_with_state("a, b, c = state", "");
  EXPECT_EQ(tensors_at_peak(module, /*donate=*/false), 6);
  EXPECT_EQ(tensors_at_peak(module, /*donate=*/true), 4);
}

TEST(Cache, AnOldTensorThatIsStillNeededKeepsItsRoom) {
  // The list holds all three old tensors until the end.
  EXPECT_EQ(tensors_at_peak(layers_with_state("a, b, c = state", " + state[0].sum()"), /*donate=*/true), 6);
}

}  // namespace
}  // namespace cleave::test
