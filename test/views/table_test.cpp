#include "views/table.h"

#include <gtest/gtest.h>

namespace cleave::test {
namespace {

TEST(Table, CountsWideLettersTwiceAndCombiningMarksNotAtAll) {
  EXPECT_EQ(width_of("\u5c42a"), 3);
  EXPECT_EQ(width_of("e\u0301"), 1);
  EXPECT_EQ(format_table("lr", {{"\u5c42", "1"}, {"e\u0301ab", "22"}}), "\u5c42    1\ne\u0301ab  22\n");
}

TEST(Table, ElidesTheMiddleOfWhatIsTooWide) {
  EXPECT_EQ(elided("abcdefghijkl", 8), "ab..ijkl");
  EXPECT_EQ(elided("\u4e00\u4e8c\u4e09\u56db\u4e94", 9), "\u4e00..\u56db\u4e94");
}

}  // namespace
}  // namespace cleave::test
