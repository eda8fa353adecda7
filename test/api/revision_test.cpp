#include <torch/csrc/jit/runtime/graph_executor.h>

#include <random>

#include "helpers/errors.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

/// Moves about a third of the nodes that may move, through `modules`.
Plan edited_at_random(Plan plan, unsigned seed) {
  std::mt19937 random(seed);
  const auto entries = std::exchange(plan.modules, {});
  for (const Plan::Node& node : plan.nodes) {
    const std::pair entry(node.name, plan.devices[random() % 3].name);
    if (random() % 2 == 0 && node.unsupported_on.empty() && std::ranges::count(entries, entry) == 0) {
      plan.modules.push_back(entry);
    }
  }
  return plan;
}

TEST(Revision, APlanWithoutItsChecksumGetsTheFiguresThatItHad) {
  for (const unsigned seed : seeds(60)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const Inputs& example = program.calls[0];
    Config config = on_sims(3, std::max<std::int64_t>(plan(module, example, on_sims(1)).devices[0].peak_bytes / 2, 1));
    config.devices.push_back(device("cpu"));
    config.fuse = seed % 4 == 0;
    const Plan first = plan(module, example, config);
    EXPECT_EQ(revise(module, Plan::from_json(first.to_json())), first);
    Plan unsealed = first;
    unsealed.checksum.clear();
    const Plan again = revise(module, unsealed, example);
    EXPECT_EQ(again.devices, first.devices);
    EXPECT_EQ(again.stages, first.stages);
    EXPECT_EQ(again.transfers, first.transfers);
    EXPECT_NEAR(again.objective.value, first.objective.value, 1e-9 * first.objective.value);
  }
}

TEST(Revision, ARandomEditIsFollowedAndEqualsTheUnsplitModuleOrIsRefused) {
  std::size_t followed = 0;
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const Inputs example = deep_copy(c10::ivalue::Tuple::create(program.calls[0])).toTupleRef().elements().vec();
    const Plan edited = edited_at_random(plan(module, example, on_sims(3)), seed);
    Plan revised;
    try {
      revised = revise(module, edited, example);
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("the edited plan cannot run")) << error.what();
      continue;
    }
    ++followed;
    for (const auto& [node, wanted] : edited.modules) {
      for (const Plan::Stage& stage : revised.stages) {
        EXPECT_TRUE(std::ranges::count(stage.nodes, node) == 0 || stage.device == wanted) << node;
      }
    }
    const auto make_split = [&] { return cleave::apply(program.module(), revised); };
    EXPECT_TRUE(behaves_alike([&] { return program.module(); }, make_split, program.calls));
    EXPECT_TRUE(stays_within(module, revised, example));
  }
  EXPECT_GT(4 * followed, seeds(100).size());
}

TEST(Revision, AWriteTakesItsBaseAlongUnlessTheEditPartsThem) {
  const Module module = script(R"(
def forward(self, x):
    y = x.exp()
    y.t().relu_()
    return y.sin()
)");
  const Inputs example{normal({4, 4})};
  Plan edited = plan(module, example, on_sims(2));
  edited.modules = {{"aten::relu_", "sim:1"}};
  EXPECT_EQ(revise(module, edited).stages.front().nodes,
            (std::vector<std::string>{"aten::exp", "aten::t", "aten::relu_"}));
  EXPECT_TRUE(behaves_alike(module, cleave::apply(module, edited), {example}));
  edited.modules.emplace_back("aten::exp", "cpu");
  EXPECT_TRUE(fails_with([&] { revise(module, edited); }, {"aten::exp", "aten::relu_"}));
}

TEST(Revision, ContainersAndNumbersAreSizedFromWhatThePlanRecords) {
  const Module module = script(R"(
def forward(self, xs: List[Tensor], named: Dict[str, Tensor], times: int, scale: float, mask: Optional[Tensor]):
    return (torch.cat(xs).repeat([times]) * scale).sum() + named["a"].t().contiguous()
)");
  c10::Dict<std::string, at::Tensor> named;
  named.insert("a", normal({3, 5}).t());
  const Inputs example{c10::List<at::Tensor>({normal({2}), normal({7})}), named, 100, 2.0, c10::IValue()};
  Plan edited = Plan::from_json(plan(module, example, on_sims(2)).to_json());
  edited.modules = {{"aten::repeat", "sim:1"}};
  const Plan revised = revise(module, edited);
  EXPECT_EQ(std::ranges::find(revised.nodes, "aten::repeat", &Plan::Node::name)->output_bytes, 4 * 900);
  EXPECT_EQ(revised, revise(module, edited, example));
}

}  // namespace
}  // namespace cleave::test
