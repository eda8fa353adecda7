#include "support/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <utility>

#include "support/fail.h"

#include <utf8proc.h>

namespace cleave {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string format_bytes(Bytes bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) {
    return fmt::format("{} B", bytes);
  }
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    amount /= 1024;
  }
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

std::string format_seconds(Seconds time) {
  if (time > 0 && time < 1e-4) {
    return time < 1e-7 ? fmt::format("{:.3g} ns", time * 1e9) : fmt::format("{:.3g} us", time * 1e6);
  }
  return time >= 1 ? fmt::format("{:.2f} s", time) : fmt::format("{:.3g} ms", std::min(time * 1e3, 999.0));
}

Bytes parse_bytes(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 10> kUnits{{{"", 1},
                                                                        {"b", 1},
                                                                        {"kb", 1e3},
                                                                        {"mb", 1e6},
                                                                        {"gb", 1e9},
                                                                        {"tb", 1e12},
                                                                        {"kib", 0x1p10},
                                                                        {"mib", 0x1p20},
                                                                        {"gib", 0x1p30},
                                                                        {"tib", 0x1p40}}};
  const std::string clean(trimmed(replaced(text, "\u00a0", " ")));
  double amount = 0;
  const auto [rest, error] = std::from_chars(clean.data(), clean.data() + clean.size(), amount);
  const std::string unit = lower_case(trimmed(std::string_view(rest, clean.data() + clean.size())));
  const auto* found = std::ranges::find(kUnits, unit, &std::pair<std::string_view, double>::first);
  if (error == std::errc() && unit.size() == 1 && unit.find_first_of("kmgt") == 0) {
    fail("the size '{0}' could count in 1000s or in 1024s\n  write {1}{2}B or {1}{2}iB", text, amount,
         static_cast<char>(std::toupper(unit[0])));
  }
  if (error == std::errc() && unit.starts_with(',')) {
    fail("the comma in the size '{}' could mark decimals or thousands\n  write it as in 2.5GiB or 2500MB", text);
  }
  if (error != std::errc() || found == kUnits.end() || !(amount >= 0)) {
    fail("'{}' is not a size\n  write bytes, or a number with KiB, MiB, GiB, TiB, KB, MB, GB or TB, such as 8GiB",
         text);
  }
  if (amount * found->second >= 0x1p60) {
    fail("the size '{}' is too large\n  leave the size out for a device without a limit", text);
  }
  return std::llround(amount * found->second);
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return result;
}

bool is_identifier(const std::string& name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
         std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), number);
  return error == std::errc() && end == std::to_address(text.end()) ? std::optional(number) : std::nullopt;
}

Letter first_letter(std::string_view text) {
  std::int32_t code = -1;
  const auto size = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()), std::ssize(text), &code);
  return {text.substr(0, std::max<std::ptrdiff_t>(size, 1)), code, static_cast<std::size_t>(utf8proc_charwidth(code))};
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Letter letter = first_letter(text);
    const std::int32_t code = letter.code < 0 ? static_cast<unsigned char>(text.front()) : letter.code;
    if (letter.code < 0 || (code < 0x20 && code != '\n') || (code >= 0x7f && code <= 0x9f)) {
      result += fmt::format("\\x{:02x}", code);
    } else if ((code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069) || (code | 1) == 0xffff) {
      result += fmt::format("\\u{:04x}", code);  // These break a line, turn its direction, or are barred from XML.
    } else {
      result += letter.bytes;
    }
    text.remove_prefix(letter.bytes.size());
  }
  return result;
}

std::string one_line(std::string_view text) {
  return replaced(printable(text), "\n", "\\n");
}

std::string replaced(std::string_view text, std::string_view old, std::string_view with) {
  std::string result;
  for (std::size_t at = text.find(old); at != std::string_view::npos; at = text.find(old)) {
    result.append(text.substr(0, at)).append(with);
    text.remove_prefix(at + old.size());
  }
  return result.append(text);
}

std::string root_cause(std::string_view message) {
  message = trimmed(message.substr(0, message.find("\nException raised from")));
  if (message.find("Traceback of TorchScript") != std::string_view::npos) {
    const std::size_t marker = message.rfind("<--- HERE");
    const std::size_t cause = message.find("Error: ", marker == std::string_view::npos ? 0 : marker);
    message.remove_prefix(message.rfind('\n', cause) + 1);
  }
  return std::string(trimmed(message.substr(0, message.find('\n'))));
}

std::vector<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr std::size_t kShown = 3;
  std::vector<std::pair<std::size_t, std::string>> ranked;
  ranked.reserve(candidates.size());
  for (const std::string& candidate : candidates) {
    ranked.emplace_back(edit_distance(lower_case(word), lower_case(candidate)), candidate);
  }
  std::ranges::sort(ranked);
  std::vector<std::string> result;
  for (std::size_t i = 0; i < std::min(kShown, ranked.size()); ++i) {
    result.push_back(std::move(ranked[i].second));
  }
  return result;
}

}  // namespace cleave
