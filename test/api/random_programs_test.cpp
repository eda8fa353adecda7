#include <ATen/CPUGeneratorImpl.h>

#include "support/random_program.h"

namespace cleave::test {
namespace {

TEST(RandomPrograms, AnyPlacementAndOrderEqualsTheUnsplitModule) {
  for (const unsigned seed : seeds(150)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    EXPECT_NO_THROW({
      const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
      const Module split = cleave::apply(program.module(), Plan::from_json(plan.to_json()));
      EXPECT_TRUE(behaves_alike(program.module(), seed % 3 == 0 ? reloaded(split) : split, program.calls));
    });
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
    const Module split = cleave::apply(module, capped);
    EXPECT_TRUE(same(generator, at::detail::getDefaultCPUGenerator().get_state()));
    EXPECT_TRUE(behaves_alike(program.module(), split, program.calls));
    EXPECT_TRUE(stays_within(module, capped, inputs));

    EXPECT_TRUE(same(program.module()._ivalue(), module._ivalue()));
    EXPECT_TRUE(same(c10::ivalue::Tuple::create(program.calls[0]), example));
    EXPECT_EQ(module.get_method("forward").graph()->toString(), code);
  }
}

}  // namespace
}  // namespace cleave::test
