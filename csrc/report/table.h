#pragma once

#include <string>
#include <vector>

namespace cleave {

/// Rows in aligned columns, safe for a terminal. `alignment` has an `l` or an `r` for each column.
std::string format_table(std::string_view alignment, const std::vector<std::vector<std::string>>& rows);

}  // namespace cleave
