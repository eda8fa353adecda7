#include "views/short_names.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <ranges>

namespace cleave {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kUsualNamespace = "aten::";

/// How much a part of a path tells, from least to most. The examples are from `model.decoder.block.3.mlp.0.dense`.
enum class Worth : std::uint8_t {
  kListName,  ///< `block`, which only says what the next part counts.
  kOuter,     ///< `model`, which most other paths start with too.
  kInner,     ///< `mlp`.
  kOwner,     ///< `decoder`, the word that is nearest before the first number, or else before the last part.
  kLast,      ///< `dense`.
  kInnerNumber,
  kFirstNumber,
};

bool has_number(std::string_view part) {
  return part.find_first_of(kDigits) != std::string_view::npos;
}

bool is_number(std::string_view part) {
  return !part.empty() && part.find_first_not_of(kDigits) == std::string_view::npos;
}

/// `parts` must not be empty.
std::vector<Worth> worth_of(const std::vector<std::string_view>& parts) {
  const std::size_t last = parts.size() - 1;
  const std::size_t pivot = std::min<std::size_t>(std::ranges::find_if(parts, has_number) - parts.begin(), last);
  std::vector<Worth> worth(parts.size());
  bool has_owner = false;
  for (std::size_t at = parts.size(); at-- > 0;) {
    if (at == pivot && has_number(parts[at])) {
      worth[at] = Worth::kFirstNumber;
    } else if (at == last && !is_number(parts[at])) {
      worth[at] = Worth::kLast;
    } else if (has_number(parts[at])) {
      worth[at] = Worth::kInnerNumber;
    } else if (at > 0 && is_number(parts[at + 1])) {
      worth[at] = Worth::kListName;
    } else if (at > pivot) {
      worth[at] = Worth::kInner;
    } else {
      worth[at] = has_owner ? Worth::kOuter : Worth::kOwner;
      has_owner = true;
    }
  }
  return worth;
}

std::string path_of(const std::vector<std::string_view>& parts, const std::vector<bool>& left_out) {
  std::string path;
  for (std::size_t at = 0; at < parts.size(); ++at) {
    const bool follows_a_gap = at > 0 && left_out[at - 1];
    if (!left_out[at]) {
      path += at == 0 || follows_a_gap ? "" : ".";
      path += parts[at];
    } else if (!follows_a_gap) {
      path += "..";
    }
  }
  return path;
}

}  // namespace

std::vector<std::string> shorter_forms(std::string_view name) {
  std::vector<std::string> forms{std::string(name)};
  // An operator outside any module has no path, and no slash.
  const std::size_t slash = name.rfind('/');
  if (slash == std::string_view::npos && name.starts_with(kUsualNamespace)) {
    forms.emplace_back(name.substr(kUsualNamespace.size()));
    return forms;
  }
  const std::string_view path = name.substr(0, slash);
  std::string op(name.substr(path.size()));
  if (!op.empty() && op.substr(1).starts_with(kUsualNamespace)) {
    op.erase(1, kUsualNamespace.size());
    forms.push_back(std::string(path) + op);
  }

  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(path, '.')) {
    parts.emplace_back(part.begin(), part.end());
  }
  if (parts.empty()) {
    return forms;
  }
  const std::vector<Worth> worth = worth_of(parts);
  std::vector<std::size_t> order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  // Of two words the outer goes first, and of two numbers the inner.
  std::ranges::sort(order, {}, [&](std::size_t at) {
    return std::pair(worth[at], worth[at] == Worth::kInnerNumber ? parts.size() - at : at);
  });
  if (op.empty()) {
    order.pop_back();  // Something must be left.
  }
  std::vector<bool> left_out(parts.size());
  for (const std::size_t at : order) {
    left_out[at] = true;
    if (std::string form = path_of(parts, left_out) + op; form.size() < forms.back().size()) {
      forms.push_back(std::move(form));
    }
  }
  return forms;
}

}  // namespace cleave
