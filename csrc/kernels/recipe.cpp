#include "kernels/recipe.h"

#include <ATen/core/functional.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

using Kind = Recipe::Operand::Kind;

constexpr std::string_view kFormat = "1";

std::string text_of(const Recipe::Operand& operand) {
  const c10::IValue& literal = operand.literal;
  if (operand.kind != Kind::kLiteral) {
    return fmt::format("{}{}", static_cast<char>(operand.kind), operand.index);
  }
  if (literal.isDouble()) {
    return fmt::format("d{}", literal.toDouble());
  }
  if (literal.isString()) {
    return "w" + literal.toStringRef();
  }
  return literal.isIntList() ? fmt::format("[{}]", fmt::join(literal.toIntVector(), ",")) : c10::str(literal);
}

std::vector<std::string_view> pieces(std::string_view text, char separator) {
  std::vector<std::string_view> result;
  for (const auto piece : std::views::split(text, separator)) {
    result.emplace_back(piece.begin(), piece.end());
  }
  return result;
}

[[noreturn]] void refuse(std::string_view word) {
  fail("a fused group is damaged at '{}'\n  fuse the original model again", word.substr(0, 40));
}

std::int64_t integer_of(std::string_view word) {
  const std::optional<std::int64_t> number = parse_integer(word);
  if (!number) {
    refuse(word);
  }
  return *number;
}

c10::IValue parse_literal(std::string_view word) {
  if (word == "None") {
    return {};
  }
  if (word == "True" || word == "False") {
    return word == "True";
  }
  if (word.starts_with('w')) {
    return std::string(word.substr(1));
  }
  if (word.starts_with('[') && word.ends_with(']')) {
    return c10::fmap(pieces(word.substr(1, word.size() - 2), ','), integer_of);
  }
  double number = 0;
  const char* const end = std::to_address(word.end());
  if (word.starts_with('d') &&
      std::from_chars(std::to_address(word.begin() + 1), end, number) == std::from_chars_result{end, {}}) {
    return number;
  }
  return integer_of(word);
}

/// Parses one operand. `operations` counts the earlier operations, whose results are all that it may refer to.
Recipe::Operand operand_of(std::string_view word, std::size_t operations) {
  if (word.empty() || std::string_view("tifs").find(word[0]) == std::string_view::npos) {
    return {.literal = parse_literal(word)};
  }
  const Recipe::Operand operand{static_cast<Kind>(word[0]), static_cast<std::size_t>(integer_of(word.substr(1)))};
  if (operand.index >= (operand.kind == Kind::kResult ? operations : UINT16_MAX)) {
    refuse(word);
  }
  return operand;
}

}  // namespace

std::string Recipe::text() const {
  std::string text(kFormat);
  for (const Operation& operation : operations) {
    text += fmt::format(";{} {}", operation.op, fmt::join(c10::fmap(operation.operands, text_of), " "));
  }
  return fmt::format("{};return s{}", text, fmt::join(outputs, " s"));
}

Recipe Recipe::parse(std::string_view text) {
  const std::vector<std::string_view> lines = pieces(text, ';');
  if (lines.size() < 3 || !lines.back().starts_with("return ")) {
    refuse(text);
  }
  if (lines[0] != kFormat) {
    fail("a fused group has format {}, and this Cleave reads format {}\n  upgrade Cleave, or fuse the original again",
         lines[0].substr(0, 9), kFormat);
  }
  Recipe recipe;
  for (const std::string_view line : std::span(lines).subspan(1)) {
    const std::vector<std::string_view> words = pieces(line, ' ');
    if (words.size() < 2) {
      refuse(line);
    }
    Operation operation{std::string(words[0])};
    for (const std::string_view word : std::span(words).subspan(1)) {
      operation.operands.push_back(operand_of(word, recipe.operations.size()));
    }
    recipe.operations.push_back(std::move(operation));
  }
  for (const Operand& output : recipe.operations.back().operands) {
    if (output.kind != Kind::kResult) {
      refuse(lines.back());
    }
    recipe.outputs.push_back(output.index);
  }
  recipe.operations.pop_back();
  return recipe;
}

std::size_t Recipe::count(Kind kind) const {
  std::size_t count = 0;
  for (const Operation& operation : operations) {
    for (const Operand& operand : operation.operands) {
      count = std::max(count, operand.kind == kind ? operand.index + 1 : 0);
    }
  }
  return count;
}

}  // namespace cleave
