#include <cleave/pass.h>

#include <random>

#include "helpers/errors.h"
#include "helpers/random_program.h"
#include "transform/stream/fetches.h"

namespace cleave::test {
namespace {

/// A random placement, with all weights on the host that can be. The devices have no limit, so fetches start at once.
Plan offloading_plan(const RandomProgram& program, unsigned seed) {
  Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
  plan.homes[""] = seed % 2 == 0 ? "cpu" : "disk";
  plan.refetch = seed % 3 == 0;
  return revise(program.module(), plan, program.calls[0]);
}

TEST(StreamedPrograms, EqualTheUnsplitModuleAndStayWithinTheirPlansInBothModes) {
  std::size_t ahead = 0;
  for (const sim::Mode mode : {sim::Mode::kPlain, sim::Mode::kCuda}) {
    const SimMode in_mode(mode);
    for (const unsigned seed : seeds(mode == sim::Mode::kPlain ? 80 : 40)) {
      const RandomProgram program = random_program(seed);
      SCOPED_TRACE("seed " + std::to_string(seed) + (mode == sim::Mode::kCuda ? ", CUDA mode\n" : "\n") +
                   program.source);
      const Plan plan = Plan::from_json(offloading_plan(program, seed).to_json());
      ahead +=
          std::ranges::count_if(plan.fetches, [](const Plan::Fetch& each) { return each.node != each.starts_before; });
      const Scratch scratch;
      const auto make_split = [&] {
        if (seed % 2 == 0) {  // LibTorch's own loader leaves the fetches plain.
          return seed % 4 == 0 ? reloaded(cleave::apply(program.module(), plan))
                               : cleave::apply(program.module(), plan);
        }
        save(program.module(), scratch / "split.pt", plan);
        return load(scratch / "split.pt");
      };
      EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
      EXPECT_TRUE(stays_within(program.module(), plan, program.calls[0]));
    }
  }
  EXPECT_GT(ahead, 20);
}

Module four_layers() {
  std::vector<std::pair<std::string, c10::IValue>> weights;
  for (const char* name : {"a", "b", "c", "d"}) {
    weights.emplace_back(name, normal({64, 64}, static_cast<int>(weights.size())).div(8));
  }
  return script("def forward(self, x):\n  return x.matmul(self.a).matmul(self.b).matmul(self.c).matmul(self.d)",
                weights);
}

Config room_for_two() {
  return {.devices = {device("sim:0", "34KiB"), device("cpu")}, .overflow = "stream"};
}

TEST(StreamedPrograms, AFetchStartsBeforeTheOperatorAheadOfItsReaderAndFinishesAfterIt) {
  Config config = room_for_two();
  config.devices[0].times = {{"", 4}};
  config.links = {{.bandwidth = 64 * 64 * 4}};  // A copy takes as long as a layer, so two buffers are best.
  const Module module = split(four_layers(), {normal({2, 64})}, config);
  const std::shared_ptr<jit::Graph> graph = inline_stages(*module.get_method("forward").graph());
  ASSERT_TRUE(overlap_fetches(*graph));
  std::string order;
  for (const jit::Node* node : graph->nodes()) {
    const std::string_view kind = node->kind().toUnqualString();
    order += kind == "_start_fetch" ? "S" : kind == "_finish_fetch" ? "F" : kind == "matmul" ? "m" : "";
  }
  EXPECT_EQ(order, "SSFmSFmSFmFm");
}

TEST(StreamedPrograms, ThePassStreamsTooAndSeesAChangedWeight) {
  const Module module = four_layers();
  const at::Tensor x = normal({2, 64});
  const auto expected = [&] {
    at::Tensor y = x;
    for (const at::Tensor& weight : module.buffers()) {
      y = y.matmul(weight);
    }
    return y;
  };
  Config config = room_for_two();
  config.strict = true;
  const PassGuard guard = register_pass(config);
  sim::reset_peaks();
  for (int call = 0; call < 5; ++call) {
    module.attr("c").toTensor().mul_(2);
    EXPECT_TRUE(same(expected(), module.get_method("forward")({x})));
  }
  EXPECT_GT(sim::peak_bytes(0), 16 << 10);
  EXPECT_LE(sim::peak_bytes(0), 34 << 10);
}

}  // namespace
}  // namespace cleave::test
