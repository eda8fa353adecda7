#include "views/table.h"

#include <gtest/gtest.h>

#include <set>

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

TEST(Table, ShortensANameByWholePartsAndKeepsItsNumberLongest) {
  const std::string name = "model.decoder.block.3.mlp.dense/aten::linear";
  EXPECT_EQ(shortened(name, 44), name);
  EXPECT_EQ(shortened(name, 43), "model.decoder.block.3.mlp.dense/linear");
  EXPECT_EQ(shortened(name, 35), "model.decoder..3.mlp.dense/linear");
  EXPECT_EQ(shortened(name, 30), "..decoder..3.mlp.dense/linear");
  EXPECT_EQ(shortened(name, 27), "..decoder..3..dense/linear");
  EXPECT_EQ(shortened(name, 20), "..3..dense/linear");
  EXPECT_EQ(shortened(name, 12), "..3../linear");
  EXPECT_EQ(shortened("features.denseblock3.denselayer16.conv1", 30), "..denseblock3.denselayer16..");
  EXPECT_EQ(shortened("aten::max_pool2d#2", 12), "max_pool2d#2");
}

TEST(Table, KeepsTheLayersOfATransformerApartInThirtyColumns) {
  std::set<std::string> forms;
  for (const char* side : {"encoder", "decoder"}) {
    for (int layer = 0; layer < 12; ++layer) {
      for (const char* part : {"query", "key", "value"}) {
        const std::string name =
            std::string("model.") + side + ".layer." + std::to_string(layer) + ".attention.self." + part;
        const std::string form = shortened(name + "/aten::linear", 30);
        EXPECT_LE(width_of(form), 30);
        forms.insert(form);
      }
    }
  }
  EXPECT_EQ(forms.size(), 2 * 12 * 3);
}

TEST(Table, FitsAnyNameInAnyWidth) {
  for (const char* name :
       {"....", "/", "a./b", ".a.1.", "aten::", "x/aten::", "one_very_long_word.1.another_long_word"}) {
    for (std::size_t width = 3; width < 40; ++width) {
      EXPECT_LE(width_of(shortened(name, width)), width) << name;
    }
  }
}

}  // namespace
}  // namespace cleave::test
