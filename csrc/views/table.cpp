#include "views/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "support/text.h"
#include "views/short_names.h"

namespace cleave {
namespace {

constexpr std::size_t kGap = 2;

std::vector<std::size_t> column_widths(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(width_of(one_line(row[i])), kColumns));
    }
  }
  return widths;
}

}  // namespace

std::size_t width_of(std::string_view text) {
  std::size_t width = 0;
  while (!text.empty()) {
    const Letter letter = first_letter(text);
    width += letter.width;
    text.remove_prefix(letter.bytes.size());
  }
  return width;
}

std::string elided(std::string_view text, std::size_t width) {
  std::size_t rest = width_of(text);
  if (rest <= width) {
    return std::string(text);
  }
  const std::size_t room = std::max<std::size_t>(width, 3) - 2;
  std::string start;
  std::size_t used = 0;
  bool is_in_start = true;
  while (!text.empty() && (is_in_start || used + rest > room)) {
    const Letter letter = first_letter(text);
    is_in_start = is_in_start && used + letter.width <= room / 3;
    if (is_in_start) {
      start += letter.bytes;
      used += letter.width;
    }
    rest -= letter.width;
    text.remove_prefix(letter.bytes.size());
  }
  return fmt::format("{}..{}", start, text);
}

std::string shortened(std::string_view name, std::size_t width) {
  if (width_of(name) <= width || name.find(' ') != std::string_view::npos) {
    return elided(name, width);
  }
  const std::vector<std::string> forms = shorter_forms(name);
  const auto fitting = std::ranges::find_if(forms, [&](const std::string& form) { return width_of(form) <= width; });
  return fitting == forms.end() ? elided(forms.back(), width) : *fitting;
}

std::string padded(std::string_view text, std::size_t width, char alignment) {
  const std::string cell = shortened(text, width);
  const std::string spaces(width - std::min(width, width_of(cell)), ' ');
  return alignment == 'l' ? cell + spaces : spaces + cell;
}

std::string wrapped(std::string_view text, std::size_t indent) {
  const std::string clean = one_line(text);
  std::string result(indent, ' ');
  std::size_t used = 0;
  for (const auto piece : std::views::split(clean, ' ')) {
    const std::string word = shortened(std::string_view(piece.begin(), piece.end()), kColumns - indent - kGap);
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

std::size_t room_beside(const std::vector<std::vector<std::string>>& rows) {
  const std::vector<std::size_t> widths = column_widths(rows);
  return kColumns - std::min(kColumns, std::accumulate(widths.begin(), widths.end(), kGap * widths.size()));
}

std::string format_table(std::string_view alignment, const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths = column_widths(rows);
  widths.resize(alignment.size());
  while (std::accumulate(widths.begin(), widths.end(), kGap * (widths.size() - 1)) > kColumns) {
    --*std::ranges::max_element(widths);
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += padded(one_line(row[i]), widths[i], alignment[i]) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace cleave
