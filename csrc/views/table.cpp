#include "views/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kGap = 2;

bool starts_a_letter(std::string_view text, std::size_t at) {
  return at == text.size() || (text[at] & 0xc0) != 0x80;
}

/// The longest start of a text that fits.
std::string_view head(std::string_view text, std::size_t width) {
  std::size_t size = std::min(text.size(), 4 * width);
  while (!starts_a_letter(text, size) || width_of(text.substr(0, size)) > width) {
    --size;
  }
  return text.substr(0, size);
}

std::string_view tail(std::string_view text, std::size_t width) {
  std::size_t at = text.size() - std::min(text.size(), 4 * width);
  while (!starts_a_letter(text, at) || width_of(text.substr(at)) > width) {
    ++at;
  }
  return text.substr(at);
}

}  // namespace

std::size_t width_of(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter < 0x80; })) {
    return text.size();
  }
  // fmt knows which letters are wide, and tells by how it pads. None is wider than its bytes.
  return (2 * text.size()) - fmt::formatted_size("{:<{}}", text, text.size());
}

std::string elided(std::string_view text, std::size_t width) {
  if (width_of(text) <= width) {
    return std::string(text);
  }
  const std::size_t room = std::max<std::size_t>(width, 3) - 2;
  const std::string_view start = head(text, room / 3);
  return fmt::format("{}..{}", start, tail(text, room - width_of(start)));
}

std::string wrapped(std::string_view text, std::size_t indent) {
  const std::string clean = one_line(text);
  std::string result(indent, ' ');
  std::size_t used = 0;
  for (const auto piece : std::views::split(clean, ' ')) {
    const std::string word = elided(std::string_view(piece.begin(), piece.end()), kColumns - indent - kGap);
    if (used > 0 && indent + used + 1 + width_of(word) > kColumns) {
      result += "\n" + std::string(indent + kGap, ' ');
      used = kGap;
    } else if (used > 0) {
      result += ' ';
      ++used;
    }
    result += word;
    used += width_of(word);
  }
  return result + "\n";
}

std::string format_table(std::string_view alignment, std::vector<std::vector<std::string>> rows) {
  std::vector<std::size_t> widths(alignment.size());
  for (std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = one_line(row[i]);
      widths[i] = std::max(widths[i], std::min(width_of(row[i]), kColumns));
    }
  }
  while (std::accumulate(widths.begin(), widths.end(), kGap * (widths.size() - 1)) > kColumns) {
    --*std::ranges::max_element(widths);
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = elided(row[i], widths[i]);
      line += alignment[i] == 'l' ? fmt::format("{:<{}}  ", cell, widths[i]) : fmt::format("{:>{}}  ", cell, widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace cleave
