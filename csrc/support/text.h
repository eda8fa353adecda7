#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// "9.4 MiB".
std::string format_bytes(Bytes bytes);

/// "12.3 ms".
std::string format_seconds(Seconds time);

/// Reads "8GiB", "2.5 mb" or "8e9". KiB, MiB, GiB and TiB count in 1024s; KB, MB, GB and TB in 1000s.
Bytes parse_bytes(std::string_view text);

/// "1 stage", "2 stages".
std::string count_of(std::size_t count, std::string_view noun);

/// The whole of `text` as a decimal integer, perhaps with a minus sign.
std::optional<std::int64_t> parse_integer(std::string_view text);

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);
bool is_identifier(const std::string& name);

std::string replaced(std::string_view text, std::string_view old, std::string_view with);

/// One character of a text, or one byte that is no valid UTF-8.
struct Letter {
  std::string_view bytes;
  std::int32_t code;  ///< Negative for such a byte.
  std::size_t width;  ///< In a terminal's columns.
};

/// The text must not be empty.
Letter first_letter(std::string_view text);

/// Escapes invalid UTF-8 and control characters other than line ends, so that a terminal cannot interpret them.
std::string printable(std::string_view text);
/// Like `printable`, but escapes line ends too.
std::string one_line(std::string_view text);

/// The one line of a LibTorch error that says what went wrong, without its C++ or TorchScript backtrace.
std::string root_cause(std::string_view message);

/// Up to three candidates that are closest to `word` by edit distance in any letter case, closest first.
std::vector<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace cleave
