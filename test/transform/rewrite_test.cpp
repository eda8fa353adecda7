#include <cleave/sim.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <cctype>
#include <set>

#include "api/planning.h"
#include "helpers/errors.h"
#include "helpers/modules.h"
#include "ir/program.h"

namespace cleave::test {
namespace {

constexpr std::int64_t kLayerBytes = 64LL * 64 * 4;

/// Three layers, of which a device with `one_layer_each` holds one.
Module layers(const std::string& more = "") {
  return script(R"(
def forward(self, x: Tensor):
  first = torch.relu(x @ self.a)
  return torch.tanh(first @ self.b) @ self.c + first + first
)" + more,
                {{"a", normal({64, 64}, 1)}, {"b", normal({64, 64}, 2)}, {"c", normal({64, 64}, 3)}});
}

Config one_layer_each() {
  return on_sims(3, kLayerBytes * 3 / 2);
}

TEST(Rewrite, AWideCutGivesTheOriginalsResultsWithinItsPeaks) {
  constexpr int kBranches = 100;
  std::string source = "def forward(self, x: Tensor):\n";
  std::string all;
  for (int branch = 0; branch < kBranches; ++branch) {
    source += fmt::format("  a{0} = torch.tanh(x + {0})\n", branch);
    all += fmt::format("a{}, ", branch);
  }
  // The first cut is before an operator, and the second before a loop.
  source += fmt::format(
      "  y = torch.stack([{0}])\n  for i in range(x.size(0)):\n    y = y + torch.vstack([{0}])\n  return y\n", all);
  const Module module = script(source);
  Config config = on_sims(3);
  config.devices[0].unsupported_ops = {"stack", "vstack"};
  config.devices[1].unsupported_ops = {"tanh", "vstack"};
  config.devices[2].unsupported_ops = {"tanh", "stack"};
  const Inputs example{normal({3})};
  const Plan result = plan(module, example, config);
  EXPECT_GE(result.transfers.size(), 2 * kBranches);
  EXPECT_TRUE(behaves_alike(module, cleave::apply(module, result), {example, example, example}));
  EXPECT_TRUE(stays_within(module, result, example));
}

/// The nodes of a kind in `forward` and in its stages.
std::vector<jit::Node*> nodes_of(const Module& module, c10::Symbol kind) {
  std::vector<jit::Node*> nodes;
  for (jit::Function* function : module._ivalue()->compilation_unit()->get_functions()) {
    if (function->name() == "forward" || function->name().starts_with("stage_")) {
      for_each_node(jit::toGraphFunction(*function).graph()->block(), [&](jit::Node* node) {
        if (node->kind() == kind) {
          nodes.push_back(node);
        }
      });
    }
  }
  return nodes;
}

/// Tries several placements of a source, before and after saving.
void expect_alike(const std::string& source, const std::vector<Inputs>& calls) {
  const auto module = [&] { return script(source, {{"state", normal({4})}}); };
  for (unsigned seed = 0; seed < 8; ++seed) {
    const Module split = cleave::apply(module(), scattered_plan(module(), calls[0], 2, seed));
    EXPECT_TRUE(behaves_alike(module(), seed % 2 == 0 ? split : reloaded(split), calls)) << "seed " << seed;
  }
}

TEST(Rewrite, CallsOneFunctionAStageAndSendsEachValueOnce) {
  const Module result = split(layers(), {normal({2, 64})}, one_layer_each());
  EXPECT_EQ(nodes_of(result, c10::prim::CallFunction).size(), 3U);
  // The input, `first` to each later device, the second layer's result, and the output.
  EXPECT_EQ(nodes_of(result, c10::aten::to).size(), 5U);
  EXPECT_EQ(plan_of(result).value_or(Plan()).transfers.size(), 5U);
  for (const jit::Node* constant : nodes_of(result, c10::prim::Constant)) {
    EXPECT_NE(constant->output()->type()->kind(), c10::TypeKind::DeviceObjType);
  }
}

// Such names make LibTorch's printer quadratic.
TEST(Rewrite, OnlyTheMethodsArgumentsHaveNamesThatEndInADigit) {
  const Module module = script(R"(
def forward(self, x0: Tensor, x1_: Tensor):
  x1 = x0 + 1
  for i0 in range(x0.size(0)):
    x1 = x1 * x1_ + i0
  return x1 - x0
)");
  const Inputs example{normal({2}, 1), normal({2}, 2)};
  const Module result = cleave::apply(module, scattered_plan(module, example, 2, 0));
  std::set<std::string> numbered;
  for (jit::Function* function : result._ivalue()->compilation_unit()->get_functions()) {
    for (const auto& [name, value] : jit::toGraphFunction(*function).graph()->debugNames()) {
      if (std::isdigit(value->debugNameBase().back()) != 0) {
        numbered.insert(value->debugNameBase());
      }
    }
  }
  EXPECT_EQ(numbered, std::set<std::string>{"x0"});
  EXPECT_TRUE(
      same(Module(module).forward(example), reloaded(result).forward({}, {{"x0", example[0]}, {"x1_", example[1]}})));
}

TEST(Rewrite, TakesInputsOnAnyDeviceAndOfAnySize) {
  Module result = split(layers(), {normal({2, 64})}, one_layer_each());
  EXPECT_TRUE(behaves_alike(layers(), result, {{normal({2, 64})}, {normal({7, 3, 64})}, {normal({2, 5})}}));
  const at::Tensor output = result.forward({normal({2, 64}).to("sim:7")}).toTensor();
  EXPECT_EQ(output.device().str(), "sim:7");
  EXPECT_TRUE(same(layers().forward({normal({2, 64})}), output));
}

TEST(Rewrite, FollowsItsWeightsWhenTheyMove) {
  Module result = split(layers(), {normal({2, 64})}, one_layer_each());
  EXPECT_TRUE(behaves_alike(layers(), reloaded(result, c10::kCPU), {{normal({2, 64})}}));
  EXPECT_TRUE(behaves_alike(layers(), result.clone(), {{normal({2, 64})}}));
  EXPECT_TRUE(behaves_alike(layers(), result, {{normal({2, 64})}}));
  result.to(c10::Device("sim:5"));
  EXPECT_TRUE(behaves_alike(layers(), result, {{normal({2, 64})}}));
}

TEST(Rewrite, PlacesTheConstantsOfAFrozenModule) {
  Module frozen = torch::jit::freeze(layers());
  const std::int64_t before = sim::allocated_bytes(2);
  const Module result = split(frozen, {normal({2, 64})}, one_layer_each());
  EXPECT_EQ(sim::allocated_bytes(2) - before, kLayerBytes);
  EXPECT_TRUE(behaves_alike(frozen, result, {{normal({2, 64})}}));
  EXPECT_TRUE(behaves_alike(frozen, reloaded(result, c10::kCPU), {{normal({2, 64})}}));
}

TEST(Rewrite, KeepsOtherMethodsWorking) {
  const std::string more = R"(
def backwards(self, x: Tensor, scale: float = 2.0):
  return (x @ self.c @ self.b + torch.ones(64)) @ self.a * scale
def decay(self):
  self.b.mul_(self.a.mean())
def replace(self, c: Tensor):
  self.c = c * 2
)";
  const Module original = layers(more);
  const Module result = split(original, {normal({2, 64})}, one_layer_each());
  EXPECT_TRUE(behaves_alike(original, result, {{normal({2, 64})}}, "backwards"));
  EXPECT_TRUE(behaves_alike(original, result, {{}}, "decay"));
  EXPECT_TRUE(behaves_alike(original, result, {{normal({64, 64}, 9)}}, "replace"));
  EXPECT_TRUE(behaves_alike(original, result, {{normal({2, 64})}}));
}

TEST(Rewrite, SplitsSeveralMethodsOverOnePlacement) {
  const Module original = layers("def head(self, h: Tensor):\n  return torch.sin(h @ self.c)\n");
  Config config = one_layer_each();
  config.methods = {{"head", {normal({8, 64})}}};
  const Plan both = plan(original, {normal({2, 64})}, config);
  EXPECT_EQ(both.methods, (std::vector<std::string>{"forward", "head"}));
  EXPECT_EQ(both.stages.back().nodes, (std::vector<std::string>{"head:aten::matmul", "head:aten::sin"}));
  EXPECT_EQ(both.stages.back().device, "sim:2");
  EXPECT_EQ(both.devices[2].peak_bytes, kLayerBytes + (2LL * 8 * 64 * 4));
  const Module result = cleave::apply(original, both);
  EXPECT_TRUE(behaves_alike(original, result, {{normal({8, 64})}}, "head"));
  EXPECT_TRUE(behaves_alike(original, result, {{normal({2, 64})}}));
}

TEST(Rewrite, PassesEveryKindOfArgumentAndResult) {
  c10::Dict<std::string, at::Tensor> named;
  named.insert("a", normal({4}, 1));
  const c10::IValue pair = c10::ivalue::Tuple::create(3, normal({4}, 2));
  expect_alike(R"(
def forward(self, scale: float, mask: Optional[Tensor], named: Dict[str, Tensor], pair: Tuple[int, Tensor],
            rest: List[Tensor], either: Union[Tensor, int]) -> Tuple[Optional[Tensor], Dict[str, List[Tensor]], int, Union[Tensor, int]]:
  y = named["a"] * scale + pair[1] * self.state
  kept: Optional[Tensor] = None
  if mask is not None:
    kept = y * mask
  return kept, {"all": rest + [torch.exp(y)]}, pair[0] + y.size(0), either
)",
               {{0.5, c10::IValue(), named, pair, c10::List<at::Tensor>(), 1},
                {2.0, normal({4}), named, pair, c10::List<at::Tensor>({normal({2})}), normal({3})}});
}

TEST(Rewrite, ShowsAWriteToAnArgumentEvenWhenItThenRaises) {
  expect_alike(R"(
def forward(self, x: Tensor, y: Tensor, fail: bool):
  before = torch.sin(y)
  x[:2].add_(self.state[:2] * 2)
  self.state.add_(1)
  assert not fail, "after the write"
  return torch.cos(y) + before
)",
               [] {
                 const at::Tensor x = normal({4});
                 return std::vector<Inputs>{{x, normal({4}, 1), false}, {x, x, false}, {x, x, true}};
               }());
}

TEST(Rewrite, KeepsAListThatTheCallerGotAlive) {
  expect_alike(R"(
def forward(self, x: Tensor, groups: List[List[Tensor]]):
  group = [torch.sin(x)]
  groups.append(group)
  group.append(torch.cos(x))
  groups[0].append(torch.exp(x))
)",
               {{normal({4}), c10::impl::GenericList(c10::ListType::ofTensors())}});
}

TEST(Rewrite, SendsATensorAgainAfterAWriteThatALoopHides) {
  expect_alike(R"(
def forward(self, x: Tensor, steps: int):
  base = torch.sin(x)
  before = torch.cos(base)
  carried = base
  for _ in range(steps):
    carried = torch.sigmoid(x)
  carried.add_(1)
  return before, torch.exp(base), carried.sum()
)",
               {{normal({4}), 1}, {normal({4}), 0}});
}

TEST(Rewrite, KeepsAWriteThatOnlyAListShows) {
  expect_alike(R"(
def forward(self, x: Tensor):
  inner = torch.sin(x)
  result = [inner]
  other = (inner, x)[1]
  inner.add_(1)
  return result, other + 1
)",
               {{normal({4})}});
}

TEST(Rewrite, MakesADrawThatOnlyADeadListKept) {
  expect_alike(R"(
def forward(self, x: Tensor):
  unseen = torch.sin(x)
  unseen.uniform_()
  dead = [unseen]
  dead.append(x)
  return torch.rand_like(x)
)",
               {{normal({4})}});
}

TEST(Rewrite, KnowsAliasesThatSchemasHide) {
  expect_alike(R"(
def forward(self, x: Tensor):
  y = torch.relu(x)
  same = torch.dropout(y, 0.5, self.training)
  y.mul_(2)
  wide = torch.cat([y, y])[::2]
  return same + 1, torch.as_strided(wide, [3], [1], 1) + 0, wide.stride(0), torch.cos(x) is x, x.contiguous() is x
)",
               {{normal({4})}});
}

TEST(Rewrite, KeepsRandomDrawsOnTheirGeneratorUnlessAllowed) {
  const Module module = script(R"(
def forward(self, x: Tensor):
  return torch.dropout(torch.relu(x), 0.5, self.training) + torch.rand_like(x)
)");
  Config config = on_sims(1);
  const Plan pinned = plan(module, {normal({64})}, config);
  ASSERT_EQ(pinned.stages.size(), 3U);
  EXPECT_EQ(pinned.stages[1].device, "cpu");
  EXPECT_EQ(pinned.stages[1].nodes, std::vector<std::string>{"aten::rand_like"});
  EXPECT_TRUE(behaves_alike(module, cleave::apply(module, pinned), {{normal({64})}}));

  config.move_random_ops = true;
  const Module moved = split(module, {normal({64})}, config);
  EXPECT_EQ(plan_of(moved).value_or(Plan()).stages.size(), 1U);
  EXPECT_FALSE(behaves_alike(module, moved, {{normal({64})}}));
}

TEST(Rewrite, MovesARegionAsOneAndListsItsBlocks) {
  const Module module = script(R"(
def forward(self, x: Tensor, steps: int):
  for step in range(steps):
    if step > 0:
      x = torch.sin(x)
  return x
)");
  const Plan result = plan(module, {normal({4}), 2}, on_sims(2));
  ASSERT_EQ(result.stages.size(), 1U);
  EXPECT_EQ(result.stages[0].nodes, std::vector<std::string>{"prim::Loop"});
  EXPECT_EQ(result.regions,
            (std::vector<Plan::Region>{{"prim::Loop", {{"aten::gt", "prim::If"}}}, {"prim::If", {{"aten::sin"}, {}}}}));
}

TEST(Rewrite, ReturnsAModuleWithoutOperatorsUnchanged) {
  const Module module = script("def forward(self, x: Tensor):\n  return x\n");
  const Plan empty = plan(module, {normal({4})}, on_sims(2));
  EXPECT_TRUE(empty.stages.empty() && empty.transfers.empty());
  const Module result = cleave::apply(module, empty);
  EXPECT_EQ(result.get_method("forward").graph()->toString(), module.get_method("forward").graph()->toString());
  EXPECT_EQ(result.num_slots(), module.num_slots());
}

TEST(Rewrite, RefusesAnotherModelsPlanAndASecondSplit) {
  const Plan made = plan(layers(), {normal({2, 64})}, one_layer_each());
  Module wider = layers();
  wider.setattr("c", normal({64, 65}));
  EXPECT_TRUE(fails_with([&] { cleave::apply(wider, made); }, {"made for another model"}));
  Module retrained = layers();
  retrained.setattr("c", normal({64, 64}, 99));
  const Module result = cleave::apply(reloaded(retrained), made);
  EXPECT_TRUE(behaves_alike(retrained, result, {{normal({2, 64})}}));
  EXPECT_TRUE(fails_with([&] { plan(result, {normal({2, 64})}, on_sims(1)); }, {"already split"}));
}

TEST(Rewrite, PutsAWeightOnItsHome) {
  const Module module = script("def forward(self, x):\n  return x @ self.weight\n", {{"weight", normal({2, 2})}});
  const Plan plan = cleave::plan(module, {normal({2, 2})}, on_sims(2));
  Analysis analysis = analyze_as_planned(module, plan);
  Layout layout = layout_of(plan, analysis, /*needs_devices=*/true);
  ASSERT_EQ(plan.stages.at(0).device, "sim:0");
  layout.placement.home[WeightId{}] = DeviceId{1};
  const Module split = rewrite(module, std::move(analysis), layout, Relocation::kCopy);
  EXPECT_EQ(split.attr("weight").toTensor().device().str(), "sim:1");
  EXPECT_TRUE(behaves_alike(module, split, {{normal({2, 2})}}));
}

}  // namespace
}  // namespace cleave::test
