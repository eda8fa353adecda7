#include <algorithm>
#include <ranges>
#include <utility>

#include "graph/devices.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {

std::vector<std::int64_t> parse_cores(std::string_view text) {
  constexpr std::int64_t kLongestRange = 1 << 16;
  std::vector<std::int64_t> cores;
  for (const auto piece : std::views::split(text, ',')) {
    const std::string_view range(piece.begin(), piece.end());
    const std::size_t dash = range.find('-');
    const std::int64_t first = parse_integer(trimmed(range.substr(0, dash))).value_or(-1);
    const std::int64_t last = parse_integer(trimmed(range.substr(dash + 1))).value_or(-1);
    if (first < 0 || last < first || last > kLongestRange) {
      fail("'{}' is not a set of cores\n  write it as lscpu does: 0-3,8", text);
    }
    std::ranges::copy(std::views::iota(first, last + 1), std::back_inserter(cores));
  }
  return cores;
}

Device parse_device(std::string_view text) {
  std::string_view name = text;
  const auto cut_off = [&](char mark) {
    const std::size_t at = std::min(name.find(mark), name.size());
    return trimmed(std::exchange(name, name.substr(0, at)).substr(at));
  };
  const std::string_view size = cut_off('=');
  const std::string_view rank = cut_off('@');
  const std::string_view cores = cut_off('[');
  Device result = size.empty() ? device(std::string(name)) : device(std::string(name), size.substr(1));
  result.rank = rank.empty() ? 0 : parse_integer(trimmed(rank.substr(1))).value_or(-1);
  if (result.rank < 0 || !(cores.empty() || cores.ends_with(']'))) {
    fail("'{}' is not a device\n  write DEVICE[CORES]@RANK=SIZE or a part of it, such as cpu[0-3] or cuda:0@1=8GiB",
         text);
  }
  if (!cores.empty()) {
    result.cores = parse_cores(cores.substr(1, cores.size() - 2));
  }
  return result;
}

}  // namespace cleave
