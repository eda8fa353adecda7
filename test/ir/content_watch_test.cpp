#include "ir/content_watch.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <random>

namespace cleave::test {
namespace {

/// Pages of their own. Shared ones cannot be watched, so only their checksums tell.
class WatchedMemory : public testing::TestWithParam<int> {
 protected:
  static constexpr std::size_t kSize = 1 << 20;

  void SetUp() override {
    void* const start = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, GetParam() | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(start, MAP_FAILED);
    pages = {static_cast<char*>(start), kSize};
    std::ranges::fill(pages, 0);
  }
  void TearDown() override { munmap(pages.data(), pages.size()); }

  std::span<char> pages;
};

// The oracle is a copy of the memory, which is taken whenever the watch reports a change.
TEST_P(WatchedMemory, ChangesExactlyWhenItDiffersFromACopy) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::span<char> memory = pages.subspan(random() % 9000, 1 + (random() % (seed % 2 == 0 ? 200'000 : 9000)));
    std::vector<char> copy(memory.begin(), memory.end());
    ContentWatch watch(memory);
    for (int step = 0; step < 200; ++step) {
      const std::array<std::size_t, 3> places{0, random() % memory.size(), memory.size() - 1};
      char& byte = memory[places.at(random() % places.size())];
      switch (random() % 32) {  // Writes are rare enough for the pages to be watched again between them.
        case 0:
          byte = static_cast<char>(byte ^ (1U << (random() % 8)));
          break;
        case 1:
          std::swap(byte, memory[random() % memory.size()]);
          break;
        case 2:
          ++pages[random() % 10'000];  // Often beside the memory, in one of its pages.
          break;
        default:
          break;
      }
      const std::size_t start = random() % 2 == 0 ? 0 : random() % memory.size();
      const std::size_t size = random() % 2 == 0 ? memory.size() - start : random() % (memory.size() - start);
      if (watch.has_changed(memory.subspan(start, size))) {
        ASSERT_FALSE(std::ranges::equal(memory, copy));
        copy.assign(memory.begin(), memory.end());
      }
      ASSERT_TRUE(std::ranges::equal(memory.subspan(start, size), std::span(copy).subspan(start, size)));
    }
  }
}

TEST_P(WatchedMemory, ChangesWhenAnyTwoFloatsOfABlockTradePlacesOrChangeSigns) {
  const std::span<float> floats(reinterpret_cast<float*>(pages.data()), 64);
  std::ranges::generate(floats, [next = 0.0F]() mutable { return ++next; });
  const Memory memory = pages.first(floats.size_bytes());
  ContentWatch watch(memory);
  for (std::size_t first = 0; first < floats.size(); ++first) {
    for (std::size_t second = 0; second < first; ++second) {
      std::swap(floats[first], floats[second]);
      ASSERT_TRUE(watch.has_changed(memory));
      floats[first] = -floats[first];
      floats[second] = -floats[second];
      ASSERT_TRUE(watch.has_changed(memory));
    }
  }
}

TEST_P(WatchedMemory, HasItsPagesWatchedOnlyIfTheyArePrivateAndOnlyOnce) {
  std::unique_ptr<PageWatch> watch = PageWatch::start(pages);
  if (GetParam() == MAP_SHARED) {
    EXPECT_EQ(watch, nullptr);
    return;
  }
  if (watch == nullptr) {
    GTEST_SKIP() << "this system does not record writes to pages";
  }
  EXPECT_EQ(PageWatch::start(pages.last(kSize / 2)), nullptr);
  EXPECT_TRUE(watch->is_unwritten(pages));
  pages.back() = 1;
  EXPECT_FALSE(watch->is_unwritten(pages));
  EXPECT_TRUE(watch->is_unwritten(pages.first(kSize / 2)));
  watch.reset();
  EXPECT_NE(PageWatch::start(pages.last(kSize / 2)), nullptr);
}

INSTANTIATE_TEST_SUITE_P(PrivateAndShared, WatchedMemory, testing::Values(MAP_PRIVATE, MAP_SHARED));

}  // namespace
}  // namespace cleave::test
