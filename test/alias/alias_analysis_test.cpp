#include <cleave/dependency_index.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/ir/irparser.h>

#include "alias/dependence_graph.h"
#include "frontend/analysis.h"
#include "helpers/modules.h"

namespace cleave::test {
namespace {

/// A graph from IR text, analysed. Nodes and values go by the names of the text.
class Parsed {
 public:
  explicit Parsed(const std::string& text) : analysis_(analyze({parse(text)}, {})) {}

  jit::Value* operator[](const std::string& name) const { return values_.at(name); }
  [[nodiscard]] const MethodAnalysis& method() const { return analysis_.methods.front(); }
  [[nodiscard]] const AliasAnalysis& aliases() const { return method().aliases; }
  [[nodiscard]] bool may_alias(const std::string& a, const std::string& b) const {
    return aliases().may_alias(values_.at(a), values_.at(b));
  }
  [[nodiscard]] const Effect& effect(const std::string& result) const {
    return method().effects.of.at(values_.at(result)->node());
  }

  /// The values in which the write to the first operand of the node behind `result` may show, sorted.
  [[nodiscard]] std::string changed_by(const std::string& result) const {
    const Operand& target = effect(result).operands.front();
    std::set<std::string> names;
    for (const std::size_t point : aliases().points_to().changed_by(target.value(), target.write)) {
      if (const jit::Value* value = aliases().points_to().points[point].value) {
        names.insert(value->debugName());
      }
    }
    return fmt::to_string(fmt::join(names, " "));
  }

  /// The nodes that the one behind `result` directly follows, by their results.
  [[nodiscard]] std::string after(const std::string& result) const {
    std::vector<std::string> names;
    for (const TaskId earlier : analysis_.graph.tasks[analysis_.task_of.at(values_.at(result)->node())].after) {
      if (const jit::Node* node = analysis_.nodes[earlier]) {
        names.push_back(node->output()->debugName());
      }
    }
    return fmt::to_string(fmt::join(names, " "));
  }

  /// The nodes that a value needs, by their results.
  [[nodiscard]] std::string slice(const std::string& value) const {
    const DependenceGraph graph = find_dependences(method().program, method().effects, aliases().locations(),
                                                   [](const jit::Node* /*draw*/) { return true; });
    ItemSet needed(graph.items.size(), false);
    add_reachable(graph.needs, std::vector{graph.id_of.at(values_.at(value))}, needed);
    std::vector<std::string> names;
    for (const jit::Node* node : method().effects.order) {
      if (needed[graph.id_of.at(node)]) {
        names.push_back(node->output()->debugName());
      }
    }
    return fmt::to_string(fmt::join(names, " "));
  }

 private:
  Program parse(const std::string& text) {
    const auto graph = std::make_shared<jit::Graph>();
    jit::parseIR(text, graph.get(), values_);
    for (const auto& [name, value] : values_) {
      value->setDebugName(name);
    }
    return {"forward", graph, {}};
  }

  std::unordered_map<std::string, jit::Value*> values_;
  Analysis analysis_;
};

constexpr const char* kWriteThroughAView = R"(
graph(%x : Tensor):
  %zero : int = prim::Constant[value=0]()
  %y : Tensor = aten::sin(%x)
  %other : Tensor = aten::cos(%x)
  %before : Tensor = aten::exp(%y)
  %v : Tensor = aten::select(%y, %zero, %zero)
  %w : Tensor = aten::zero_(%v)
  %later : Tensor = aten::tanh(%y)
  %all : (Tensor, Tensor, Tensor) = prim::TupleConstruct(%other, %before, %later)
  return (%all))";

TEST(AliasAnalysis, AViewSharesItsBasesMemoryAndANewResultDoesNot) {
  const Parsed graph(kWriteThroughAView);
  EXPECT_TRUE(graph.may_alias("v", "y"));
  EXPECT_FALSE(graph.may_alias("y", "x"));
  EXPECT_TRUE(graph.aliases().has_writers(graph["y"]));
  EXPECT_FALSE(graph.aliases().has_writers(graph["x"]));
  EXPECT_FALSE(graph.aliases().is_external(graph["y"]));
  EXPECT_EQ(graph.aliases().alias_set(graph["zero"]), kNone<AliasSetId>);
  EXPECT_EQ(graph.aliases().to_string(), "{y, v, w} written\n{other, before, later, all}\n");
}

TEST(CopyRules, AWriteThroughAViewNeedsTheOriginalBackToItsMaker) {
  const Parsed graph(kWriteThroughAView);
  EXPECT_EQ(graph.effect("w").operands[0].access, Access::kOriginal);
  EXPECT_EQ(graph.effect("v").operands[0].access, Access::kOriginal);
  EXPECT_EQ(graph.effect("later").operands[0].access, Access::kCopy);
  ASSERT_EQ(graph.method().copies.groups.size(), 1);
  EXPECT_EQ(graph.method().copies.groups[0].nodes,
            (std::vector{graph["y"]->node(), graph["v"]->node(), graph["w"]->node()}));
  EXPECT_TRUE(copy_holds(graph.method(), graph["y"], graph["before"]->node(), graph["v"]->node()));
  EXPECT_FALSE(copy_holds(graph.method(), graph["y"], graph["before"]->node(), graph["later"]->node()));
}

TEST(Ordering, AWriteFollowsEarlierReadsAndALaterReadFollowsIt) {
  const Parsed graph(kWriteThroughAView);
  EXPECT_EQ(graph.after("w"), "before v");
  EXPECT_EQ(graph.after("later"), "y w");
  EXPECT_EQ(graph.after("other"), "");
}

TEST(DependenceGraph, AReadNeedsTheWritesBeforeItAndNoOthers) {
  const Parsed graph(kWriteThroughAView);
  EXPECT_EQ(graph.slice("before"), "y before");
  EXPECT_EQ(graph.slice("later"), "y v w later");
}

TEST(CopyRules, AWriteThatNothingElseSeesTakesACopy) {
  const Parsed graph(R"(
graph(%x : Tensor):
  %y : Tensor = aten::sin(%x)
  %z : Tensor = aten::relu_(%y)
  return (%z))");
  EXPECT_TRUE(graph.effect("z").consumes);
  EXPECT_EQ(graph.effect("z").operands[0].access, Access::kCopy);
  EXPECT_FALSE(graph.aliases().has_data_writers(graph["y"]));
}

TEST(AliasAnalysis, TwoTensorsInAListShareAnAliasSetAndNoLocation) {
  const Parsed graph(R"(
graph(%x : Tensor):
  %a : Tensor = aten::sin(%x)
  %b : Tensor = aten::cos(%x)
  %list : Tensor[] = prim::ListConstruct(%a)
  %longer : Tensor[] = aten::append(%list, %b)
  %w : Tensor = aten::zero_(%a)
  %c : Tensor = aten::exp(%b)
  return (%list))");
  EXPECT_EQ(graph.aliases().alias_set(graph["a"]), graph.aliases().alias_set(graph["b"]));
  EXPECT_FALSE(graph.may_alias("a", "b"));
  EXPECT_TRUE(graph.may_alias("a", "list"));
  EXPECT_EQ(graph.effect("longer").operands[0].write, Write::kContainer);
  EXPECT_EQ(graph.changed_by("longer"), "list longer");
  EXPECT_EQ(graph.changed_by("w"), "a list longer w");
  EXPECT_EQ(graph.slice("c"), "b c");
}

constexpr const char* kWritesToArguments = R"(
graph(%x : Tensor, %y : Tensor, %first : int[], %second : int[]):
  %one : int = prim::Constant[value=1]()
  %w : Tensor = aten::zero_(%x)
  %longer : int[] = aten::append(%first, %one)
  %z : Tensor = aten::sin(%y)
  %size : int = aten::len(%second)
  %all : (Tensor, int) = prim::TupleConstruct(%z, %size)
  return (%all))";

TEST(AliasAnalysis, TheCallerMayPassOneObjectTwiceAndEveryClientKnows) {
  const Parsed graph(kWritesToArguments);
  EXPECT_TRUE(graph.may_alias("x", "y"));
  EXPECT_TRUE(graph.may_alias("first", "second"));
  EXPECT_FALSE(graph.may_alias("x", "first"));
  EXPECT_EQ(graph.changed_by("w"), "w x y");
  EXPECT_EQ(graph.changed_by("longer"), "first longer second");
  EXPECT_EQ(graph.slice("z"), "w z");
  EXPECT_EQ(graph.slice("size"), "longer size");
  const DependencyIndex index(graph.method().program.graph);
  EXPECT_EQ(index.writers(graph["y"]), std::vector{graph["w"]->node()});
  EXPECT_EQ(index.writers(graph["second"]), std::vector{graph["longer"]->node()});
}

TEST(AliasAnalysis, TiedWeightsShareMemoryAndEveryClientKnows) {
  const at::Tensor table = normal({2, 2});
  const Module module = script(R"(
def forward(self, x):
  self.table.add_(1)
  return x @ self.tied @ self.other
)",
                               {{"table", table}, {"tied", table.t()}, {"other", normal({2, 2})}});
  const AnalyzedProgram method(prepare(module, module.get_method("forward").function()));
  const DependencyIndex index(module);
  for (const auto& [value, attribute] : method.program.attributes) {
    if (attribute.value.isTensor()) {
      EXPECT_EQ(method.aliases.has_writers(value), attribute.path != "other") << attribute.path;
      EXPECT_EQ(index.writers(index.value(attribute.path)).size(), attribute.path != "other" ? 1 : 0) << attribute.path;
    }
  }
}

TEST(AliasAnalysis, AWriteInALoopComesAfterAllOfTheLoop) {
  const Parsed graph(R"(
graph(%x : Tensor, %trips : int):
  %yes : bool = prim::Constant[value=1]()
  %start : Tensor = aten::sin(%x)
  %end : Tensor = prim::Loop(%trips, %yes, %start)
    block0(%i : int, %carried : Tensor):
      %w : Tensor = aten::neg_(%carried)
      %next : Tensor = aten::t(%w)
      -> (%yes, %next)
  return (%end))");
  EXPECT_TRUE(graph.may_alias("end", "start"));
  EXPECT_TRUE(graph.aliases().is_loop_carried(graph["start"]));
  EXPECT_TRUE(graph.aliases().is_written_after(graph["start"], graph.effect("next").position));
}

TEST(Effects, ANormWritesItsStatisticsOnlyWhileItTrains) {
  const std::string source = R"(
def forward(self, x):
  return torch.batch_norm(x, None, None, self.mean, self.var, self.learns, 0.1, 1e-5, False)
)";
  for (const bool learns : {false, true}) {
    const Module module = script(source, {{"mean", normal({2})}, {"var", normal({2})}, {"learns", learns}});
    const AnalyzedProgram method(prepare(module, module.get_method("forward").function()));
    const std::vector<Operand>& operands = method.effects.of.at(method.effects.order.back()).operands;
    EXPECT_FALSE(operands[0].is_written());
    EXPECT_TRUE(operands[3].is_written());
    EXPECT_EQ(operands[3].is_written_now(), learns);
    const DependencyIndex index(module);
    EXPECT_EQ(index.writers(index.value("mean")).size(), learns ? 1 : 0);
  }
}

}  // namespace
}  // namespace cleave::test
