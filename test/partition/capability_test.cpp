#include <algorithm>
#include <random>

#include "cost/memory.h"
#include "graph/constraints.h"
#include "graph/operator_support.h"
#include "graph/placement.h"
#include "helpers/errors.h"
#include "helpers/graphs.h"
#include "partition/grouping.h"
#include "partition/strategy.h"

namespace cleave::test {
namespace {

/// One operator for each letter, with the earlier operators that it reads; 0 is the input. Every result is returned.
/// 'a' runs anywhere and 'v' is a view; 'b' does not run on the first device, and 'c' only on the last.
struct Case {
  TaskGraph graph;
  Devices devices;

  Case(const std::string& letters, const std::vector<std::vector<int>>& reads, Devices offered)
      : devices(std::move(offered)) {
    GraphBuilder builder(1);
    std::vector<ValueId> values{GraphBuilder::input()};
    for (std::size_t i = 0; i < letters.size(); ++i) {
      std::vector<ValueId> inputs;
      for (const int read : reads.empty() ? std::vector{static_cast<int>(i)} : reads[i]) {
        inputs.push_back(values[read]);
      }
      values.push_back(builder.op(inputs, 1, /*weight=*/100));
    }
    graph = builder.finish(values);
    std::vector<Restriction> restrictions;
    for (std::size_t i = 0; i < letters.size(); ++i) {
      const auto id = static_cast<TaskId>(i + 1);
      graph.tasks[id].op = letters[i] == 'v' ? "aten::view" : std::string("aten::") + letters[i];
      graph.tasks[id].inputs = graph.tasks[id].after;
      if (letters[i] == 'b' || letters[i] == 'c') {
        restrictions.push_back({id, DeviceSet().set().reset(0).set(1, letters[i] == 'b'), "is not supported"});
      }
    }
    restrict_tasks(graph, devices, restrictions);
  }

  /// The verified stages, such as "0:12 1:3" for operators 1 and 2 on device 0, and then 3 on device 1.
  [[nodiscard]] std::string stages(const PlanOptions& keys, std::string_view strategy = "capability") const {
    const Placement placement = place(graph, devices, strategy, {keys}).placement;
    const std::vector<Stage> all = cut_into_stages(graph, placement);
    verify(graph, devices, placement, all, exact_memory(graph, devices, placement).memory);
    std::string text;
    for (const Stage& stage : all) {
      text += fmt::format("{}{}:", text.empty() ? "" : " ", index(stage.device));
      for (const TaskId task : stage.tasks) {
        text += std::to_string(index(task));
      }
    }
    return text;
  }
};

Devices one_and_host(Bytes memory = 1000) {
  return devices_with({memory}, /*host=*/true);
}

PlanOptions singles() {
  return {.allows_single_node_partition = true};
}

TEST(Capability, MergesSidewaysButNeverIntoACycle) {
  EXPECT_EQ(Case("abab", {{0}, {1}, {0}, {3}}, one_and_host()).stages(singles()), "0:13 1:24");
  EXPECT_EQ(Case("aba", {{0}, {1}, {1, 2}}, one_and_host()).stages(singles()), "0:1 1:2 0:3");
}

TEST(Capability, EachDeviceInTurnTakesFromWhatIsLeft) {
  const Case three("abcab", {{0}, {1}, {1}, {2, 3}, {3}}, devices_with({1000, 1000}, /*host=*/true));
  EXPECT_EQ(three.stages(singles()), "0:1 2:3 1:25 0:4");
}

TEST(Capability, DropsGroupsThatComputeTooLittle) {
  const Case chain("aabavbaaa", {}, one_and_host());
  EXPECT_EQ(chain.stages(singles()), "0:12 1:3 0:45 1:6 0:789");
  EXPECT_EQ(chain.stages({}), "0:12 1:3456 0:789");
  EXPECT_EQ(chain.stages({.allowed_single_node_partition_ops = {"aten::a"}}), chain.stages(singles()));
  EXPECT_EQ(chain.stages({.non_compute_ops = {"a"}}), "1:123456789");
  EXPECT_EQ(chain.stages({.min_block_size = 3}), "1:123456 0:789");
}

TEST(Capability, TrimsViewsOffTheEndsAndNotFromTheMiddle) {
  EXPECT_EQ(Case("vvavav", {}, one_and_host()).stages({.remove_bookend_non_compute_ops = true}), "1:12 0:345 1:6");
}

TEST(Capability, LeavesToTheNextDeviceWhatItHasNoRoomFor) {
  EXPECT_EQ(Case("aabaa", {}, one_and_host(310)).stages(singles()), "0:12 1:3 0:4 1:5");
  EXPECT_TRUE(fails_with([] { return Case("aaa", {}, devices_with({150, 150})).stages({}); }, {"no placement fits"}));
}

TEST(Constraints, EveryStrategyHonoursSupportAndMemoryTogether) {
  EXPECT_EQ(Case("aabaa", {}, one_and_host()).stages({}, "auto"), "0:12 1:3 0:45");
  EXPECT_EQ(Case("aabaa", {}, devices_with({1000, 1000})).stages({}, "auto"), "1:12345");
  EXPECT_EQ(Case("aaab", {}, devices_with({310, 110})).stages({}, "auto"), "0:123 1:4");
  EXPECT_EQ(Case("ab", {}, one_and_host()).stages({}, "single"), "1:12");
  EXPECT_TRUE(fails_with([] { return Case("bb", {}, devices_with({1000, 150})).stages({}, "auto"); },
                         {"only on sim:1", "150 B", "op1 is not supported"}));
}

TEST(Support, MatchesNamesOverloadsAndGlobs) {
  EXPECT_TRUE(op_matches("add", "aten::add", "Tensor") && op_matches("aten::add.Tensor", "aten::add", "Tensor"));
  EXPECT_FALSE(op_matches("aten::add", "aten::add_", "Tensor") ||
               op_matches("aten::add.Scalar", "aten::add", "Tensor"));
  EXPECT_TRUE(op_matches("aten::fft_*", "aten::fft_rfft", "default") && op_matches("*", "torchvision::nms", "default"));
  const Predicate wide_mm =
      all_of({any_of({op_is("mm"), op_is("bmm")}), negate([](const NodeInfo& node) { return node.inputs.empty(); })});
  EXPECT_TRUE(wide_mm({"", "aten::bmm", "default", "", {TensorInfo()}, {}}));
  EXPECT_FALSE(wide_mm({"", "aten::bmm", "default", "", {}, {}}));
  EXPECT_FALSE(wide_mm({"", "aten::add", "default", "", {TensorInfo()}, {}}));
}

TEST(Grouping, MakesAsFewGroupsAsTheBestOrderDoes) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    TaskGraph graph;
    IdVector<TaskId, Support> support;
    for (int i = 0; i < 7; ++i) {
      Task task;
      std::ranges::copy_if(graph.top_level, std::back_inserter(task.after), [&](TaskId) { return random() % 3 == 0; });
      graph.top_level.push_back(graph.tasks.add(task));
      support.add(random() % 3 == 0 ? Support::kNo : Support::kYes);
    }
    // The runs of supported tasks in an order, or 99 if the order cannot run.
    const auto runs = [&](const std::vector<TaskId>& order) {
      int count = 0;
      for (auto at = order.begin(); at != order.end(); ++at) {
        if (std::ranges::any_of(graph.tasks[*at].after,
                                [&](TaskId id) { return std::find(at, order.end(), id) != order.end(); })) {
          return 99;
        }
        count += support[*at] == Support::kYes && (at == order.begin() || support[*(at - 1)] == Support::kNo) ? 1 : 0;
      }
      return count;
    };
    int fewest = 99;
    std::vector<TaskId> order = graph.top_level;
    do {
      fewest = std::min(fewest, runs(order));
    } while (std::ranges::next_permutation(order).found);

    order.clear();
    const std::vector<Group> groups = group_supported(graph, support, {{graph.top_level, false}});
    for (const Group& group : groups) {
      order.insert(order.end(), group.tasks.begin(), group.tasks.end());
    }
    EXPECT_EQ(order.size(), graph.top_level.size());
    EXPECT_EQ(runs(order), fewest);
    EXPECT_EQ(std::ranges::count_if(groups, &Group::supported), fewest);
  }
}

}  // namespace
}  // namespace cleave::test
