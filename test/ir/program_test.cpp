#include "ir/program.h"

#include <fmt/format.h>

#include <algorithm>

#include "helpers/modules.h"

namespace cleave::test {
namespace {

std::int64_t count_in(const Module& module, const char* kind) {
  const Program program = prepare(module, module.get_method("forward").function());
  program.graph->lint();
  EXPECT_EQ(program.graph->inputs().size(), 2);
  return std::ranges::count(all_nodes(*program.graph), c10::Symbol::fromQualString(kind), &jit::Node::kind);
}

/// Sums 1,200 weights between two reads of `first`, to which `last` is tied. Nothing needs `unused`.
Module with_many_weights(const std::string& change) {
  const at::Tensor tied = normal({2});
  std::vector<std::pair<std::string, c10::IValue>> weights{{"first", tied}, {"last", tied}, {"unused", normal({2})}};
  std::string source = "def forward(self, x: Tensor):\n  dead = self.unused * 2\n  x = x + self.first.exp()\n";
  for (int i = 0; i < 1200; ++i) {
    weights.emplace_back(fmt::format("w{}", i), normal({2}, i));
    source += fmt::format("  x = x + self.w{}\n", i);
  }
  return script(source + change + "  return x + self.first.exp()\n", weights);
}

TEST(Program, MergesEqualExpressionsOfWeightsAndDropsDeadOnes) {
  const Module module = with_many_weights("");
  EXPECT_EQ(count_in(module, "aten::exp"), 1);
  EXPECT_EQ(count_in(module, "prim::GetAttr"), 1201);
  EXPECT_EQ(count_in(module, "prim::profile"), 0);
}

TEST(Program, KnowsThatAWriteToOneWeightMayChangeAnyOther) {
  const Module module = with_many_weights("  self.last.add_(1)\n");
  EXPECT_EQ(count_in(module, "aten::exp"), 2);
  EXPECT_EQ(count_in(module, "aten::add_"), 1);
}

}  // namespace
}  // namespace cleave::test
