#include <fmt/ranges.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <random>
#include <ranges>

#include "helpers/errors.h"
#include "helpers/random_program.h"
#include "ir/program.h"

namespace cleave::test {
namespace {

using jit::Node;

template <class T>
std::string names(const DependencyIndex& index, const std::vector<T*>& items) {
  return fmt::format("{}", fmt::join(c10::fmap(items, [&](const T* item) { return index.name(item); }), " "));
}

Module branching() {
  return script(R"(
def forward(self, x, flag: bool):
  a = torch.mm(x, self.weight)
  b = torch.sin(a)
  a[0].zero_()
  if flag:
    b = torch.cos(a)
  values, order = torch.sort(b)
  return torch.cat([values, a, x])
)",
                {{"weight", normal({2, 2})}});
}

TEST(DependencyIndex, ListsWritersThroughViewsAndReadersInProgramOrder) {
  const DependencyIndex index(branching());
  EXPECT_EQ(names(index, index.nodes()), "aten::mm aten::sin aten::select aten::zero_ prim::If aten::sort aten::cat");
  EXPECT_EQ(names(index, index.writers(index.value("aten::mm"))), "aten::mm aten::zero_");
  EXPECT_EQ(names(index, index.readers(index.value("aten::mm"))), "aten::sin aten::select prim::If aten::cat");
  EXPECT_EQ(names(index, index.writers(index.value("aten::sin"))), "aten::sin");
  EXPECT_EQ(names(index, index.readers(index.value("weight"))), "aten::mm");
  EXPECT_EQ(names(index, index.reads(index.node("prim::If"))), "flag aten::sin aten::mm");
  EXPECT_EQ(names(index, index.writes(index.node("aten::zero_"))), "aten::zero_ aten::select");
  EXPECT_EQ(names(index, index.writes(index.node("aten::sort"))), "aten::sort[0] aten::sort[1]");
}

TEST(DependencyIndex, OfAGraphKeepsTheAttributesOfTwoSubmodulesApart) {
  const Module counter = script("def forward(self):\n  return self.count.add_(1)\n", {{"count", normal({1})}});
  const Module both = script("def forward(self):\n  return self.a.count.add_(1), self.b.count.neg_()\n",
                             {{"a", counter._ivalue()}, {"b", counter.deepcopy()._ivalue()}});
  const DependencyIndex index(both.get_method("forward").graph());
  const Node* result = index.graph()->outputs()[0]->node();
  EXPECT_EQ(index.writers(result->input(1)->node()->input()).size(), 2);  // Its read, and neg_.
  const std::vector<Node*> before = index.between({}, {result->input(0)->node()->input(0)}).nodes;
  EXPECT_EQ(std::ranges::count(before, result->input(1)->node()), 0);
}

TEST(DependencyIndex, ForgetsAConstantThatWentWithItsBranch) {
  const auto graph = std::make_shared<jit::Graph>();
  const at::Tensor table = normal({2});
  jit::Value* outer = graph->insertConstant(table);
  Node* branch = graph->insertNode(graph->create(prim::If, {graph->addInput()->setType(c10::BoolType::get())}, 0));
  {
    const jit::WithInsertPoint inside(branch->addBlock());
    graph->insert(c10::Symbol::aten("neg_"), {graph->insertConstant(table)});
  }
  branch->addBlock();
  graph->registerOutput(outer);
  DependencyIndex index(graph);
  EXPECT_EQ(index.writers(outer), std::vector{branch});
  index.remove(branch);
  EXPECT_TRUE(index.writers(outer).empty());
}

TEST(DependencyIndex, GivesWhatEntersAndLeavesABlockOrAStretchOfIt) {
  const DependencyIndex index(branching());
  EXPECT_EQ(names(index, index.between().inputs), "x weight flag");
  EXPECT_EQ(names(index, index.between().outputs), "aten::cat");
  const DependencyIndex::Span span = index.between({index.value("aten::mm")}, {index.value("prim::If")});
  EXPECT_EQ(names(index, span.nodes), "aten::sin aten::select aten::zero_ prim::If");
  EXPECT_EQ(names(index, span.inputs), "aten::mm flag");
  EXPECT_EQ(names(index, span.outputs), "aten::mm prim::If");

  const DependencyIndex yes = index.blocks(index.node("prim::If")).front();
  EXPECT_EQ(names(yes, yes.between().inputs), "aten::mm");
  EXPECT_EQ(names(yes, yes.readers(yes.value("aten::mm"))), "aten::cos");
  EXPECT_EQ(yes.owner(), index.node("prim::If"));
  EXPECT_EQ(yes.parent().value_or(yes).nodes(), index.nodes());
  EXPECT_FALSE(index.parent());
  EXPECT_TRUE(fails_with([&] { return yes.reads(index.node("aten::mm")); }, {"aten::mm is in another block"}));
}

TEST(DependencyIndex, CroppingAnInputFreesItsWritersAndAWrongCropChangesNothing) {
  DependencyIndex index(branching());
  const std::string before = index.graph()->toString();
  Node* cat = index.node("aten::cat");
  EXPECT_TRUE(fails_with([&] { index.crop_input(cat, index.value("weight")); }, {"does not read it", "aten::sort[0]"}));
  EXPECT_TRUE(fails_with([&] { index.crop_output(cat, index.value("x")); }, {"does not make it"}));
  EXPECT_TRUE(fails_with([&] { index.remove(index.node("aten::sort")); }, {"aten::cat still reads aten::sort[0]"}));
  EXPECT_TRUE(fails_with([&] { return index.node("aten::sorts"); }, {"nearest are: aten::sort"}));
  EXPECT_EQ(index.graph()->toString(), before);

  EXPECT_FALSE(index.should_remove(index.node("aten::sort")));
  index.crop_input(cat, index.value("aten::sort[0]"));
  const DependencyIndex inner = index.blocks(index.node("prim::If")).front();
  for (const char* name : {"aten::sort", "prim::If", "aten::sin"}) {
    ASSERT_TRUE(index.should_remove(index.node(name))) << name;
    index.remove(index.node(name));
  }
  EXPECT_FALSE(index.should_remove(index.node("aten::zero_")));
  EXPECT_TRUE(fails_with([&] { return inner.nodes(); }, {"is gone"}));

  const at::Tensor x = normal({2, 2}, 1);
  EXPECT_TRUE(same(branching().forward({x, true}).toTensor().slice(0, 2), index.module().forward({x, true})));
}

TEST(DependencyIndex, AReservedResultBecomesAnInputAndAReservedWeightStays) {
  DependencyIndex index(branching());
  index.remove(index.node("aten::mm"), {index.value("aten::mm"), index.value("weight")});
  EXPECT_TRUE(index.writers(index.value("weight")).empty());
  EXPECT_EQ(names(index, index.writers(index.value("aten::mm"))), "aten::zero_");
  Module edited = index.module();
  const at::Tensor x = normal({2, 2}, 1);
  EXPECT_TRUE(
      same(branching().forward({x, false}), edited.forward({x, false, x.mm(edited.attr("weight").toTensor())})));

  index.crop_input(index.node("aten::sin"), index.value("aten::mm"));
  EXPECT_TRUE(fails_with([&] { return index.module(); }, {"aten::mm was cropped from aten::sin"}));
}

TEST(DependencyIndex, SideEffectsCommunicationVisibleWritesAndEarlierDrawsStay) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::parseIR(R"(
graph(%x : Tensor):
  %none : NoneType = prim::Constant()
  %unused : Tensor = aten::relu(%x)
  %seen : Tensor = aten::neg_(%x)
  %sent : Tensor = _c10d_functional::wait_tensor(%x)
  %first : Tensor = aten::rand_like(%x, %none, %none, %none, %none, %none)
  %last : Tensor = aten::randn_like(%x, %none, %none, %none, %none, %none)
  return (%x))",
               graph.get());
  graph->appendNode(graph->create(c10::prim::Print, {graph->inputs()[0]}, 0));
  DependencyIndex index(graph);
  const auto removable = [&] {
    std::vector<Node*> nodes = index.nodes();
    std::erase_if(nodes, [&](Node* node) { return !index.should_remove(node); });
    return names(index, nodes);
  };
  EXPECT_EQ(removable(), "aten::relu aten::randn_like");
  index.remove(index.node("aten::randn_like"));
  EXPECT_EQ(removable(), "aten::relu aten::rand_like");
}

void for_each_block(const DependencyIndex& index, const std::function<void(DependencyIndex)>& visit) {
  visit(index);
  for (Node* node : index.nodes()) {
    for (const DependencyIndex& inner : index.blocks(node)) {
      for_each_block(inner, visit);
    }
  }
}

/// Whether a node or its blocks have a value as an input, by looking at every one.
bool mentions(Node* node, const jit::Value* value) {
  return std::ranges::count(node->inputs(), value) > 0 || std::ranges::any_of(node->blocks(), [&](jit::Block* block) {
           return mentions(block->return_node(), value) ||
                  std::any_of(block->nodes().begin(), block->nodes().end(),
                              [&](Node* inner) { return mentions(inner, value); });
         });
}

void expect_same_index(const DependencyIndex& edited, const DependencyIndex& fresh) {
  ASSERT_EQ(edited.nodes(), fresh.nodes());
  EXPECT_EQ(edited.between().inputs, fresh.between().inputs);
  EXPECT_EQ(edited.between().outputs, fresh.between().outputs);
  for (Node* node : fresh.nodes()) {
    EXPECT_EQ(edited.reads(node), fresh.reads(node));
    EXPECT_EQ(edited.writes(node), fresh.writes(node));
    EXPECT_EQ(edited.should_remove(node), fresh.should_remove(node));
    for (jit::Value* value : fresh.reads(node)) {
      std::vector<Node*> readers = fresh.nodes();
      std::erase_if(readers, [&](Node* each) { return !mentions(each, value); });
      EXPECT_EQ(edited.readers(value), readers);
      EXPECT_EQ(edited.writers(value), fresh.writers(value));
    }
    for (std::size_t i = 0; i < node->blocks().size(); ++i) {
      expect_same_index(edited.blocks(node)[i], fresh.blocks(node)[i]);
    }
  }
}

/// Returns the names of the values that it reserved.
std::vector<std::string> edit_at_random(const DependencyIndex& whole, std::mt19937& random) {
  std::vector<std::pair<DependencyIndex, Node*>> all;
  for_each_block(whole, [&](const DependencyIndex& block) {
    for (Node* node : block.nodes()) {
      all.emplace_back(block, node);
    }
  });
  if (all.empty()) {
    return {};
  }
  auto [index, node] = all[random() % all.size()];
  std::vector<jit::Value*> read = index.reads(node);
  std::erase_if(read, [](const jit::Value* value) { return value->type()->is_module(); });
  std::vector<jit::Value*> made = index.writes(node);
  std::erase_if(made, [&](const jit::Value* value) { return value->node() != node; });
  const unsigned kind = random() % 3;
  if (kind == 0 && !read.empty()) {
    index.crop_input(node, read[random() % read.size()]);
  } else if (kind == 1 && !made.empty()) {
    index.crop_output(node, made[random() % made.size()]);
  } else if (index.should_remove(node)) {
    index.remove(node);
  } else {
    made.insert(made.end(), read.begin(), read.begin() + (read.empty() ? 0 : 1));
    std::vector<std::string> reserved = c10::fmap(made, [&](const jit::Value* each) { return index.name(each); });
    index.remove(node, made);
    return reserved;
  }
  return {};
}

TEST(DependencyIndex, AfterRandomEditsItEqualsOneBuiltAfresh) {
  for (const unsigned seed : seeds(60)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Module module = program.module();
    const DependencyIndex index(prepare(module, module.get_method("forward").function()).graph);
    std::mt19937 random(seed);
    std::vector<std::string> reserved;
    for (int edit = 0; edit < 12; ++edit) {
      std::ranges::copy(edit_at_random(index, random), std::back_inserter(reserved));
      std::erase_if(reserved, [&](const std::string& name) {  // It went with the region around it.
        return static_cast<bool>(fails_with([&] { return index.value(name); }, {}));
      });
      index.graph()->lint();
      expect_same_index(
          index, DependencyIndex(index.graph(), c10::fmap(reserved, [&](auto& each) { return index.value(each); })));
    }
  }
}

std::size_t remove_what_should_go(DependencyIndex index) {
  std::size_t removed = 0;
  const std::vector<Node*> nodes = index.nodes();
  for (Node* node : std::views::reverse(nodes)) {
    if (index.should_remove(node)) {
      index.remove(node);
      ++removed;
      continue;
    }
    for (jit::Value* made : node->blocks().empty() ? std::vector<jit::Value*>() : index.writes(node)) {
      if (made->node() == node && !made->hasUses()) {
        index.crop_output(node, made);
      }
    }
    for (const DependencyIndex& inner : index.blocks(node)) {
      removed += remove_what_should_go(inner);
    }
  }
  return removed;
}

TEST(DependencyIndex, RemovingAllThatShouldGoLeavesWhatTheCallerSees) {
  std::size_t removed = 0;
  for (const unsigned seed : seeds(150)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    const Module original = program.module();
    const Module edited = program.module();
    removed += remove_what_should_go(DependencyIndex(edited.get_method("forward").graph()));
    EXPECT_TRUE(behaves_alike(original, edited, program.calls));
  }
  EXPECT_GT(removed, 50);
}

}  // namespace
}  // namespace cleave::test
