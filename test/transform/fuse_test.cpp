#include <fmt/ranges.h>

#include "helpers/errors.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

/// Checks the fused module against the original, and returns its groups as "mul add; relu".
std::string groups_in(const std::string& body, bool lone_ops = false) {
  const auto make = [&] { return script("def forward(self, x, y):\n  " + body, {{"weight", normal({8}, 2)}}); };
  const Inputs example{normal({4, 8}), normal({4, 8}, 1)};
  const Module fused = reloaded(fuse(make(), example, {.lone_ops = lone_ops, .exact = true}));
  EXPECT_TRUE(behaves_alike(make(), fused, {example, {normal({40, 8}), normal({1, 8}, 1)}})) << body;
  const auto text = [](const FusedGroup& group) {
    return fmt::format("{}",
                       fmt::join(c10::fmap(group.nodes, [](const std::string& node) { return node.substr(6); }), " "));
  };
  return fmt::format("{}", fmt::join(c10::fmap(groups_of(fused), text), "; "));
}

TEST(Fuse, JoinsNeighboursAndKeepsWhatIsUsedOutsideAsAnOutput) {
  EXPECT_EQ(groups_in("a = x * y\n  s = a.sum()\n  return torch.relu(a + 1), s"), "mul add relu");
  EXPECT_EQ(groups_in("return torch.gelu(x + self.weight)"), "add gelu");
  EXPECT_EQ(groups_in("return (x.mm(y.t()).add_(x.size(0))).relu_()"), "add_ relu_");
}

TEST(Fuse, NeverMakesACycleThroughANodeOutside) {
  EXPECT_EQ(groups_in("a = torch.exp(x * y)\n  return torch.tanh(a / a.sum(1, True))"), "mul exp; div tanh");
}

TEST(Fuse, NeverCrossesAWriteToWhatAMemberReads) {
  EXPECT_EQ(groups_in("a = x * 2\n  x[0].zero_()\n  return a + x"), "");
  EXPECT_EQ(groups_in("b = x.clone()\n  a = b * 2\n  b[0].zero_()\n  return a + b"), "");
  EXPECT_EQ(groups_in("a = (x + 1).float()\n  b = a * 2\n  a[0].zero_()\n  return a, b"), "");
}

TEST(Fuse, SplitsByTheShapesOfTheOutputs) {
  EXPECT_EQ(groups_in("w = torch.sigmoid(self.weight * 2)\n  return torch.relu(x * w), w"), "mul sigmoid; mul#2 relu");
}

TEST(Fuse, WrapsLoneOperatorsOnRequest) {
  EXPECT_EQ(groups_in("return torch.tanh(x).t()"), "");
  EXPECT_EQ(groups_in("return torch.tanh(x).t()", /*lone_ops=*/true), "tanh");
}

TEST(Fuse, NormPatternsFuseOnlyWhereTheirInnerValuesHaveNoOtherUser) {
  const std::string layer = "n = torch.layer_norm(x, [8], self.weight)\n  ";
  const std::string group = "n = torch.group_norm(x, 2, self.weight)\n  ";
  EXPECT_EQ(groups_in(layer + "return x * torch.sigmoid(n)"), "layer_norm sigmoid mul");
  EXPECT_EQ(groups_in(layer + "return x * torch.sigmoid(n), n"), "sigmoid mul");
  EXPECT_EQ(groups_in(group + "return torch.silu(n)"), "group_norm silu");
  EXPECT_EQ(groups_in(group + "return torch.sigmoid(n) * n"), "group_norm sigmoid mul");
  EXPECT_EQ(groups_in(group + "return torch.silu(n), n"), "");
  EXPECT_EQ(groups_in("s = x + y\n  return torch.layer_norm(s, [8]), s"), "add layer_norm");
}

TEST(Fuse, CountsTheBytesThatItSavesAndRefusesWhatItWouldGetWrong) {
  const Inputs example{normal({4, 8})};
  const Module fused = fuse(script("def forward(self, x):\n  a = x * 2\n  return torch.relu(a + 1), a"), example);
  // Of 128 bytes each: the read of a, and the write and the read of a + 1.
  EXPECT_EQ(groups_of(fused).at(0).bytes_saved, 3 * 128);
  EXPECT_TRUE(fails_with([&] { fuse(fused, example); }, {"already fused"}));
  EXPECT_TRUE(fails_with([&] { split(fused, example, on_sims(1)); }, {"is fused", "split the original"}));
}

TEST(Fuse, RandomProgramsEqualTheUnfusedModule) {
  std::size_t groups = 0;
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const auto make_fused = [&] { return fuse(program.module(), program.calls[0], {.lone_ops = seed % 2 == 0}); };
    groups += groups_of(make_fused()).size();
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_fused, program.calls));
  }
  EXPECT_GT(groups, 100);
}

}  // namespace
}  // namespace cleave::test
