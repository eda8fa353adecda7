#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/testing/file_check.h>

#include "helpers/errors.h"
#include "helpers/modules.h"
#include "ir/program.h"

namespace cleave::test {
namespace {

using Names = std::vector<std::string>;

c10::IValue layer(const std::string& expression, int seed = 0) {
  return script("def forward(self, x):\n  return " + expression, {{"weight", normal({4, 4}, seed)}})._ivalue();
}

c10::IValue linear(int seed) {
  return layer("torch.mm(x, self.weight)", seed);
}

Names weights_of(const Module& module) {
  Names names;
  for (const auto& buffer : module.named_buffers()) {
    names.push_back(buffer.name);
  }
  return names;
}

/// The third call, by which the executor has optimised the code.
c10::IValue run(Module module, const Inputs& inputs) {
  c10::IValue result;
  for (int call = 0; call < 3; ++call) {
    result = module.forward(deep_copy(c10::ivalue::Tuple::create(inputs)).toTupleRef().elements().vec());
  }
  return result;
}

std::string code_of(const Module& module) {
  return prepare(module, module.get_method("forward").function()).graph->toString(false);
}

at::Tensor product(const at::Tensor& x, int seed) {
  return x.mm(normal({4, 4}, seed));
}

Module chain() {
  return script(
      "def forward(self, x):\n  assert x.dim() == 2, 'flat'\n  y = self.b.forward(self.a.forward(x).relu_())\n"
      "  assert y.size(0) < 9, 'tall'\n  return self.c.forward(y)",
      {{"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
}

TEST(Prune, ReturnsOutputsInTheOrderGivenAndAsTheyWereBeforeBeingOverwritten) {
  const at::Tensor x = normal({2, 4});
  const Module pruned = reloaded(prune(chain(), {"b", "a"}));
  EXPECT_TRUE(same(c10::ivalue::Tuple::create(product(product(x, 1).relu(), 2), product(x, 1)), run(pruned, {x})));
  EXPECT_EQ(weights_of(pruned), (Names{"a.weight", "b.weight"}));
  jit::testing::FileCheck().check_not("aten::clone")->check_not("relu_")->run(code_of(prune(chain(), {"a"})));
}

TEST(Prune, KeepsTheChecksBeforeItsLastOutputAndNoLaterOnes) {
  const Module head = prune(chain(), {"b"});
  EXPECT_TRUE(fails_with<std::exception>([&] { run(head, {normal({4})}); }, {"flat"}));
  EXPECT_EQ(run(head, {normal({9, 4})}).toTensor().size(0), 9);
  EXPECT_TRUE(fails_with<std::exception>([&] { run(prune(chain(), {}, {"a"}), {normal({9, 4})}); }, {"tall"}));
}

TEST(Prune, ATailLeavesItsArgumentAloneAndLacksTheHeadsWeights) {
  const at::Tensor x = normal({2, 4});
  const at::Tensor between = product(x, 1);
  Module tail = prune(chain(), {}, {"a"});
  EXPECT_TRUE(same(chain().forward({x}), tail.forward({between})));
  EXPECT_TRUE(same(product(x, 1), between));
  EXPECT_EQ(weights_of(tail), (Names{"b.weight", "c.weight"}));
  EXPECT_EQ(weights_of(prune(chain(), {}, {"b"}, {"a"})), (Names{"a.weight", "c.weight"}));
}

TEST(Prune, ItsResultKeepsThePathsSoItCanBePrunedAndSplitAgain) {
  const at::Tensor x = normal({2, 4});
  const Module head = reloaded(prune(chain(), {"b"}));
  EXPECT_TRUE(same(product(x, 1), run(prune(head, {"a"}), {x})));
  Config config = on_sims(2);
  config.pin = {{"a", "sim:0"}, {"b", "sim:1"}};
  const Module parts = split(head, {x}, config);
  EXPECT_TRUE(behaves_alike(head, parts, {{x}}));
  EXPECT_TRUE(fails_with([&] { prune(parts, {"a"}); }, {"is split", "prune the original"}));
}

TEST(Prune, ASecondPruningRefusesAModuleThatNowReturnsSomethingElse) {
  const Module outer = script("def forward(self, x):\n  return self.a.forward(x) + 1", {{"a", chain()._ivalue()}});
  const Module pruned = reloaded(prune(outer, {"a.b"}));
  EXPECT_TRUE(fails_with([&] { prune(pruned, {"a"}); }, {"a no longer returns what it did"}));
  EXPECT_TRUE(same(product(normal({2, 4}), 1), run(prune(pruned, {"a.a"}), {normal({2, 4})})));
  EXPECT_TRUE(fails_with([&] { prune(pruned, {"0"}); }, {"outputs has '0'"}));
}

TEST(Prune, KeepsTheEarlierDrawsThatTheOriginalMakes) {
  const Module model = script(
      "def forward(self, x):\n  unused = torch.rand(4)\n  first = torch.rand(4)\n  return first, x + torch.rand(4)");
  at::manual_seed(1);
  const c10::IValue actual = Module(prune(model, {"[1]"})).forward({normal({4})});
  at::manual_seed(1);
  EXPECT_TRUE(same(Module(model).forward({normal({4})}).toTupleRef().elements()[1], actual));
}

TEST(Prune, ATailDoesNotSeedTheGeneratorAgain) {
  const Module model = script(
      "def forward(self, x):\n  torch.manual_seed(3)\n  return self.a.forward(x + torch.rand(4)) * torch.rand(4)",
      {{"a", linear(1)}});
  const c10::IValue whole = run(model, {normal({2, 4})});
  EXPECT_TRUE(same(whole, prune(model, {}, {"a"}).forward({run(prune(model, {"a"}), {normal({2, 4})})})));
}

TEST(Prune, EachStageOfAPlanCanBeCutOutByItsNodesNames) {
  const Module model = script(
      "def forward(self, x):\n  y = self.a.forward(x)\n  return self.c.forward(self.b.forward(y + torch.sin(y)) * "
      "torch.sin(y))",
      {{"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
  const at::Tensor x = normal({2, 4});
  Config config = on_sims(2);
  config.pin = {{"a", "sim:0"}, {"aten::sin", "sim:0"}, {"b", "sim:0"}, {"aten::mul", "sim:1"}, {"c", "sim:1"}};
  const Plan planned = plan(model, {x}, config);
  ASSERT_EQ(planned.stages.size(), 2);
  const Names cut = planned.stages[1].inputs;
  const Inputs between = run(prune(model, cut), {x}).toTupleRef().elements().vec();
  EXPECT_TRUE(same(run(model, {x}), run(prune(model, {}, cut), between)));
  EXPECT_EQ(weights_of(prune(model, {}, cut)), Names{"c.weight"});
}

TEST(Prune, DropsUnusedResultsOfBranchesAndUnusedLoopCarriedValues) {
  const Module model = script(R"(
def forward(self, x, steps: int):
  p, q = x, x
  for i in range(steps):
    if i % 2 == 0:
      p, q = self.a.forward(p), self.b.forward(q)
    q = torch.sin(q) + p
  return p, q
)",
                              {{"a", linear(1)}, {"b", linear(2)}});
  const Module pruned = reloaded(prune(model, {"0"}));
  const at::Tensor x = normal({2, 4});
  EXPECT_TRUE(same(product(product(x, 1), 1), run(pruned, {x, 3})));
  EXPECT_EQ(weights_of(pruned), Names{"a.weight"});
  jit::testing::FileCheck().check_not("aten::sin")->run(code_of(pruned));
  for (const jit::Node* node : all_nodes(*pruned.get_method("forward").graph())) {
    EXPECT_TRUE(node->blocks().empty() || node->outputs().size() == 1);
  }
}

TEST(Prune, ACallIsChosenByItsNumberAlsoInALoop) {
  const Module model = script(
      "def forward(self, x, steps: int):\n  x = self.a.forward(x)\n  for _ in range(steps):\n    x = "
      "self.a.forward(x)\n  return x",
      {{"a", layer("x + 1")}});
  const at::Tensor one = at::ones({1});
  EXPECT_TRUE(same(c10::ivalue::Tuple::create(one.add(1), one.add(3), one.add(6), one.add(5)),
                   run(reloaded(prune(model, {"a#1", "a#3", "a#-1", "a#-2"})), {one, 5})));
  EXPECT_TRUE(fails_with<std::exception>([&] { run(prune(model, {"a#3"}), {one, 1}); }, {"no a#3 on these inputs"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"a"}); }, {"a is called in a loop", "a#1", "a#-1"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"a#0"}); }, {"there is no a#0"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {}, {"a#2"}); }, {"a#2 cannot be an input"}));
  EXPECT_TRUE(same(one.add(2), run(prune(model, {}, {"a#1", "steps"}), {one, 2})));
}

TEST(Prune, TakesPartsOfDictsListsAndTuplesWithoutTheOtherParts) {
  const Module model = script(R"(
def forward(self, x):
  out: Dict[str, Tensor] = {}
  out['main'] = self.a.forward(x)
  out['aux'] = self.b.forward(x)
  both = [self.c.forward(x)]
  both.append(x)
  return out, both
)",
                              {{"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
  const at::Tensor x = normal({2, 4});
  const Module pruned = prune(model, {"[0][aux]", "[-1][1]"});
  EXPECT_TRUE(same(c10::ivalue::Tuple::create(product(x, 2), x), run(pruned, {x})));
  EXPECT_EQ(weights_of(pruned), Names{"b.weight"});
  EXPECT_TRUE(fails_with([&] { prune(model, {"[0][out]"}); }, {"there is no [0][out]", "aux, main"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"[1][2]"}); }, {"0 to 1"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"[2]"}); }, {"no part of a Tuple"}));
}

TEST(Prune, AWriteToOneTensorOfAListIsNotNeededByAnother) {
  const Module model = script(R"(
def forward(self, x):
  first = self.a.forward(x)
  first[0].zero_()
  second = self.b.forward(first)
  second[1].zero_()
  return [first, second], self.c.forward(second)
)",
                              {{"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
  const at::Tensor given = normal({2, 4});
  const at::Tensor zeroed = given.clone();
  zeroed[1].zero_();
  EXPECT_TRUE(same(product(zeroed, 3), run(prune(model, {"c"}, {"b"}), {given})));
}

TEST(Prune, KeepsALaterWriteToStateThatTheNextCallReads) {
  const auto make = [] {
    return script(
        "def forward(self, x):\n  y = self.a.forward(x + self.total)\n  self.total.add_(self.b.forward(x))\n  return "
        "y, self.c.forward(y)",
        {{"total", normal({2, 4}, 4)}, {"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
  };
  const Module model = make();
  const Module pruned = prune(model, {"a"});
  EXPECT_TRUE(same(run(make(), {normal({2, 4})}).toTupleRef().elements()[0], run(pruned, {normal({2, 4})})));
  EXPECT_EQ(weights_of(pruned), (Names{"total", "a.weight", "b.weight"}));
  EXPECT_TRUE(same(make()._ivalue(), model._ivalue()));
}

TEST(Prune, KeepsOnlyTheUsedPartOfAStorageAndWhatWasTiedStaysTied) {
  const at::Tensor all = normal({1024, 4});
  const Module model =
      script("def forward(self, x):\n  return x + self.part + self.tied.t(), x + self.rest[:4]",
             {{"part", all.slice(0, 512, 516)}, {"tied", all.slice(0, 512, 516).t()}, {"rest", all.slice(0, 0, 512)}});
  const Module pruned = reloaded(prune(model, {"[0]"}));
  EXPECT_TRUE(same(run(model, {normal({4, 4})}).toTupleRef().elements()[0], run(pruned, {normal({4, 4})})));
  EXPECT_EQ(pruned.attr("part").toTensor().storage().nbytes(), 4 * 4 * 4);
  EXPECT_TRUE(pruned.attr("part").toTensor().is_alias_of(pruned.attr("tied").toTensor()));
}

TEST(Prune, NamesTheValuesThatTheNewInputsDoNotGive) {
  const Module model = script(
      "def forward(self, x, mask):\n  y = self.a.forward(x)\n  return self.c.forward(self.b.forward(y) * mask + y)",
      {{"a", linear(1)}, {"b", linear(2)}, {"c", linear(3)}});
  EXPECT_TRUE(fails_with([&] { prune(model, {}, {"b", "mask"}); }, {"the outputs need a,", "comes from x"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {}, {"a"}); }, {"the outputs need mask,"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {}, {"a", "a/aten::mm"}); }, {"are one value"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"b/aten::mn"}); }, {"outputs has 'b/aten::mn'", "are: b/aten::mm"}));
  EXPECT_TRUE(fails_with([&] { prune(model, {"a"}, {}, {"c.weights"}); }, {"reserved has", "are: c.weight"}));
  EXPECT_EQ(weights_of(prune(model, {}, {"b", "mask", "a"})), Names{"c.weight"});
}

TEST(Prune, AnInputAlsoServesTheModuleThatMadeIt) {
  const Module inner = script("def forward(self, x):\n  y = x + 1\n  return y, y * 2");
  const Module model =
      script("def forward(self, x):\n  y, z = self.a.forward(x)\n  return y + z", {{"a", inner._ivalue()}});
  EXPECT_TRUE(same(normal({4}).mul(3), run(prune(model, {}, {"a[0]"}), {normal({4})})));
}

TEST(Prune, RefusesACutThatALaterWriteWouldHaveCrossed) {
  const Module model =
      script("def forward(self, x):\n  y = x + 1\n  view = self.a.forward(y)\n  y.mul_(2)\n  return view + 1",
             {{"a", layer("x.t()")}});
  EXPECT_TRUE(fails_with([&] { prune(model, {}, {"a"}); }, {"a cannot be an input", "aten::mul_ then writes"}));
}

}  // namespace
}  // namespace cleave::test
