#include "support/text.h"

#include "graph/devices.h"
#include "helpers/errors.h"

namespace cleave::test {
namespace {

TEST(Sizes, ReadBinaryAndDecimalUnits) {
  EXPECT_EQ(parse_bytes("8GiB"), 8LL << 30);
  EXPECT_EQ(parse_bytes("8 GB"), 8'000'000'000);
  EXPECT_EQ(parse_bytes(" 2.5 mib "), 2'621'440);
  EXPECT_EQ(parse_bytes("8e9"), 8'000'000'000);
  EXPECT_EQ(parse_bytes("123"), 123);
}

TEST(Sizes, RefuseWhatIsAmbiguousOrAbsurd) {
  for (const char* text : {"", "GiB", "-1", "nan", "8GiB more"}) {
    EXPECT_TRUE(fails_with([&] { parse_bytes(text); }, {"is not a size"})) << text;
  }
  EXPECT_TRUE(fails_with([] { parse_bytes("8G"); }, {"8GB or 8GiB"}));
  EXPECT_TRUE(fails_with([] { parse_bytes("1,5GiB"); }, {"decimals or thousands"}));
  EXPECT_TRUE(fails_with([] { parse_bytes("1e30"); }, {"too large"}));
}

TEST(Sizes, PrintInTheLargestUnitThatFits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.5 KiB");
  EXPECT_EQ(format_bytes(8LL << 30), "8.0 GiB");
}

TEST(Text, KeepsControlCharactersFromTheTerminal) {
  EXPECT_EQ(printable("a\x1b[2J\xc2\x9b\xc3\xa9\n"), "a\\x1b[2J\\x9b\xc3\xa9\n");
}

TEST(Text, FindsTheCauseUnderABacktrace) {
  EXPECT_EQ(root_cause("bad shape\nException raised from f at x.cpp:1\nframe #0"), "bad shape");
  EXPECT_EQ(root_cause("The following operation failed.\nTraceback of TorchScript (most recent call last):\n"
                       "  raise ValueError('x')\n  ~~~ <--- HERE\nbuiltins.ValueError: too many rows\n"),
            "builtins.ValueError: too many rows");
}

TEST(Devices, HaveOneSpelling) {
  EXPECT_EQ(canonical_device(" CUDA "), "cuda:0");
  EXPECT_EQ(canonical_device("cpu:0"), "cpu");
  EXPECT_TRUE(fails_with([] { canonical_device("cuda:-1"); }, {"is not a device"}));
}

TEST(Devices, RefuseAListThatCannotBeMeant) {
  EXPECT_TRUE(fails_with([] { Devices({}, "cpu"); }, {"no devices"}));
  EXPECT_TRUE(fails_with([] { Devices({device("cuda", 1), device("cuda:0", 1)}, "cpu"); }, {"cuda:0 is listed twice"}));
  EXPECT_TRUE(fails_with([] { Devices({{.device = "sim:0", .memory = 8, .reserve = 8}}, "cpu"); }, {"leaves nothing"}));
}

TEST(Devices, OverflowOnlyToAnUnlimitedHostListedLast) {
  EXPECT_EQ(Devices({device("sim:0", 1), device("cpu")}, "cpu").overflow(), DeviceId{1});
  EXPECT_EQ(Devices({device("cpu"), device("sim:0", 1)}, "cpu").overflow(), kNone<DeviceId>);
  EXPECT_EQ(Devices({device("sim:0", 1), device("cpu", 9)}, "cpu").overflow(), kNone<DeviceId>);
}

}  // namespace
}  // namespace cleave::test
