#include "ir/insertions.h"

#include <gtest/gtest.h>

#include <numeric>

namespace cleave::test {
namespace {

TEST(Insertions, PutEachNodeBeforeItsPlaceInTheOrderGiven) {
  constexpr std::int64_t kEach = 100;
  jit::Graph graph;
  const std::array places{graph.insertConstant(kEach)->node(), graph.insertConstant((2 * kEach) + 1)->node()};
  Insertions insertions;
  for (std::int64_t number = 0; number < kEach; ++number) {
    for (std::int64_t place = 0; place < 2; ++place) {
      const jit::WithInsertPoint guard(insertions.before(places[place]));
      graph.insertConstant((place * (kEach + 1)) + number);
    }
  }
  insertions.finish();

  graph.lint();
  std::vector<std::int64_t> numbers;
  for (const jit::Node* node : graph.nodes()) {
    numbers.push_back(node->i(c10::attr::value));
  }
  std::vector<std::int64_t> expected((2 * kEach) + 2);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(numbers, expected);
}

}  // namespace
}  // namespace cleave::test
