#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Text for a terminal of 80 columns.
namespace cleave {

inline constexpr std::size_t kColumns = 80;

/// The columns that printable text takes.
std::size_t width_of(std::string_view text);

/// Printable text, with dots in place of as much of its middle as is too wide.
std::string elided(std::string_view text, std::size_t width);

/// The longest of a name's `shorter_forms` that fits. If none does, or if the text is no name, it is `elided`.
std::string shortened(std::string_view name, std::size_t width);

/// The same, filled up to the width with spaces. `alignment` is `l` or `r`.
std::string padded(std::string_view text, std::size_t width, char alignment);

/// One paragraph, made printable and broken at spaces. Lines after the first are indented by two more.
std::string wrapped(std::string_view text, std::size_t indent = 0);

/// The columns that `format_table` leaves for one more cell at the end of each row.
std::size_t room_beside(const std::vector<std::vector<std::string>>& rows);

/// Rows in aligned columns, made printable and narrowed to fit. `alignment` has an `l` or an `r` for each column.
std::string format_table(std::string_view alignment, const std::vector<std::vector<std::string>>& rows);

}  // namespace cleave
