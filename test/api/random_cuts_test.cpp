#include <ATen/ATen.h>
#include <fmt/format.h>

#include <random>

#include "helpers/forced_cuts.h"
#include "helpers/random_program.h"
#include "support/text.h"

namespace cleave::test {
namespace {

std::vector<unsigned> seeds_and(unsigned quick, std::initializer_list<unsigned> rare) {
  std::vector<unsigned> all = seeds(quick);
  all.insert(all.end(), rare);
  return all;
}

TEST(RandomCuts, ProgramsWithViewsWritesAndStateEqualTheOriginal) {
  std::size_t runs = 0;
  // The rare ones reshape a piece that is expanded, send a run's operand for another reader, and draw into a transposed
  // tensor.
  for (const unsigned seed : seeds_and(40, {396, 408, 753})) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    EXPECT_NO_THROW({
      Plan::Cuts cuts = random_cuts(program.module(), program.calls[0], seed);
      runs += cuts.chunks.size();
      const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed, /*fuse=*/false, cuts);
      const auto make_split = [&] {
        const Module split = cleave::apply(program.module(), Plan::from_json(plan.to_json()));
        return seed % 3 == 0 ? reloaded(split) : split;
      };
      EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
      EXPECT_TRUE(stays_within(program.module(), plan, program.calls[0]));
    });
  }
  EXPECT_GT(runs, 40);
}

/// A network on images of four channels, with skips between all its layers. Each keeps the image's size.
Module random_network(unsigned seed, std::string& source) {
  const std::vector<std::string> layers{
      "torch.conv2d($, self.@, None, [1], [1])",
      "torch.conv2d($, self.@, self.bias, [1], [2], [2]).relu_()",
      "torch.conv2d(torch.pad($, [1, 1, 1, 1], 'reflect'), self.@)",
      "torch.conv_transpose2d(torch.conv2d($, self.@, None, [2], [1]), self.@, None, [2], [1], [1])",
      "torch.upsample_bilinear2d(torch.max_pool2d($, [2]), None, False, [2.0, 2.0])",
      "torch.upsample_nearest2d(torch.avg_pool2d($, [3], [2], [1]), [x.size(2), x.size(3)])",
      "torch.tanh($).add_($)",
      "torch.cat([$, $], 1)[:, 1::2] * self.bias.view(4, 1, 1)",
      "$ * torch.sigmoid($.mean([2, 3], True))",
      "torch.softmax($, 3) + $",
      "torch.linear($.permute(0, 2, 3, 1), self.@_flat, self.bias).permute(0, 3, 1, 2)",
      "torch.mm($.permute(0, 2, 3, 1).reshape(-1, 4), self.@_flat).view(b, h, -1, 4).permute(0, 3, 1, 2)",
      "torch.scaled_dot_product_attention($, $, $, None, 0.0, True)",
      "torch.softmax($ @ $.transpose(2, 3) / x.size(3), -1) @ $",
      "torch.sin($) if x.size(0) > 1 else torch.cos(torch.max_pool2d($, [3], [1], [1]))",
  };
  std::mt19937 random(seed);
  std::vector<std::string> values{"x"};
  std::vector<std::pair<std::string, c10::IValue>> weights{{"bias", normal({4}, 1)}};
  const auto recent = [&] { return values[values.size() - 1 - (random() % (random() % 3 == 0 ? values.size() : 1))]; };
  source = "def forward(self, x):\n  b, h = x.size(0), x.size(2)\n";
  for (int layer = 0; layer < 6; ++layer) {
    const std::string name = fmt::format("v{}", layer);
    std::string code = replaced(layers[random() % layers.size()], "self.@", "self." + name);
    for (std::size_t at = code.find('$'); at != std::string::npos; at = code.find('$')) {
      code.replace(at, 1, recent());
    }
    weights.emplace_back(name, normal({4, 4, 3, 3}, layer) / 6);
    weights.emplace_back(name + "_flat", normal({4, 4}, layer) / 2);
    source += fmt::format("  {} = {}\n", values.emplace_back(name), code);
  }
  source += fmt::format("  return v5 + 0, {} + 1", recent());
  return script(source, weights);
}

TEST(RandomCuts, NetworksEqualTheOriginalOnOtherShapesAndStayWithinThePlan) {
  const at::NoGradGuard no_grad;
  std::size_t runs = 0;
  std::size_t shards = 0;
  for (const unsigned seed : seeds_and(20, {300})) {  // That one sends a piece that it also stores.
    std::string source;
    Module network = random_network(seed, source);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + source);
    const Inputs example{normal({2, 4, 14, 10}, 1)};
    const Plan::Cuts cuts = random_cuts(network, example, seed);
    runs += cuts.chunks.size();
    shards += cuts.shards.size();
    const Plan plan = scattered_plan(network, example, 2, seed, /*fuse=*/seed % 5 == 0, cuts);
    Module split = cleave::apply(network, Plan::from_json(plan.to_json()));
    split = seed % 3 == 0 ? reloaded(split) : split;
    const at::Tensor channels_last = normal({3, 4, 8, 16}, 2).contiguous(at::MemoryFormat::ChannelsLast);
    for (const at::Tensor& x :
         {example[0].toTensor(), normal({1, 4, 2, 4}, 3), channels_last, normal({1, 4, 26, 6}, 4)}) {
      EXPECT_TRUE(same(network.forward({x}), split.forward({x}))) << x.sizes();
    }
    EXPECT_TRUE(stays_within(network, plan, example));
  }
  EXPECT_GT(runs, 20);
  EXPECT_GT(shards, 15);
}

}  // namespace
}  // namespace cleave::test
