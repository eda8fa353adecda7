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
/// The last line's first word, for each `Recipe::Ending`.
constexpr std::array<std::string_view, 4> kEndings{"return", "arena", "pass", "keep"};

std::string text_of(const Recipe::Operand& operand) {
  const c10::IValue& literal = operand.literal;
  if (operand.kind == Kind::kList) {
    return fmt::format("({})", fmt::join(c10::fmap(operand.items, text_of), ","));
  }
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

/// Parses one operand. `results` counts those of the earlier operations, which are all that it may refer to.
Recipe::Operand operand_of(std::string_view word, std::size_t results) {
  if (word.starts_with('(') && word.ends_with(')') && word.rfind('(') == 0) {
    return {.kind = Kind::kList,
            .items = c10::fmap(pieces(word.substr(1, word.size() - 2), ','),
                               [&](std::string_view item) { return operand_of(item, results); })};
  }
  if (word.empty() || std::string_view("tifs").find(word[0]) == std::string_view::npos) {
    return {.literal = parse_literal(word)};
  }
  const Recipe::Operand operand{static_cast<Kind>(word[0]), static_cast<std::size_t>(integer_of(word.substr(1)))};
  if (operand.index >= (operand.kind == Kind::kResult ? results : UINT16_MAX)) {
    refuse(word);
  }
  return operand;
}

}  // namespace

std::string_view Recipe::Operation::name() const {
  constexpr std::string_view kSpace = "aten::";
  std::string_view bare = op;
  bare = bare.starts_with(kSpace) ? bare.substr(kSpace.size(), bare.find('.') - kSpace.size()) : "";
  return bare.substr(0, bare.size() - (bare.ends_with('_') ? 1 : 0));
}

std::optional<c10::OperatorHandle> Recipe::Operation::in_this_torch() const {
  const std::size_t dot = op.find('.');
  return c10::Dispatcher::singleton().findSchema(
      {op.substr(0, dot), dot == std::string::npos ? "" : op.substr(dot + 1)});
}

void Recipe::Operation::for_each_operand(c10::function_ref<void(const Operand&)> visit) const {
  for (const Operand& operand : operands) {
    for (const Operand& each : operand.kind == Kind::kList ? std::span(operand.items) : std::span(&operand, 1)) {
      visit(each);
    }
  }
}

std::string Recipe::text() const {
  std::string text(kFormat);
  for (const Operation& operation : operations) {
    text += fmt::format(";{}{} {}", operation.op, operation.results > 1 ? fmt::format("*{}", operation.results) : "",
                        fmt::join(c10::fmap(operation.operands, text_of), " "));
  }
  return fmt::format("{};{} s{}", text, kEndings.at(static_cast<std::size_t>(ending)), fmt::join(outputs, " s"));
}

Recipe Recipe::parse(std::string_view text) {
  constexpr std::int64_t kMostResults = 8;
  const std::vector<std::string_view> lines = pieces(text, ';');
  if (lines.size() < 3) {
    refuse(text);
  }
  if (lines[0] != kFormat) {
    fail("a fused group has format {}, and this Cleave reads format {}\n  upgrade Cleave, or fuse the original again",
         lines[0].substr(0, 9), kFormat);
  }
  Recipe recipe;
  std::size_t results = 0;
  for (const std::string_view line : std::span(lines).subspan(1)) {
    const std::vector<std::string_view> words = pieces(line, ' ');
    if (words.size() < 2) {
      refuse(line);
    }
    const std::size_t star = words[0].find('*');
    const std::int64_t count = star == std::string_view::npos ? 1 : integer_of(words[0].substr(star + 1));
    if (count < 1 || count > (recipe.operations.size() + 3 == lines.size() ? kMostResults : 1)) {
      refuse(line);
    }
    Operation operation{std::string(words[0].substr(0, star)), {}, static_cast<std::size_t>(count)};
    for (const std::string_view word : std::span(words).subspan(1)) {
      operation.operands.push_back(operand_of(word, results));
    }
    results += operation.results;
    recipe.operations.push_back(std::move(operation));
  }
  const std::size_t ending = std::ranges::find(kEndings, recipe.operations.back().op) - kEndings.begin();
  for (const Operand& output : recipe.operations.back().operands) {
    if (output.kind != Kind::kResult || ending == kEndings.size()) {
      refuse(lines.back());
    }
    recipe.outputs.push_back(output.index);
  }
  recipe.ending = static_cast<Ending>(ending);
  recipe.operations.pop_back();
  return recipe;
}

std::size_t Recipe::count(Kind kind) const {
  std::size_t count = 0;
  for (const Operation& operation : operations) {
    operation.for_each_operand(
        [&](const Operand& operand) { count = std::max(count, operand.kind == kind ? operand.index + 1 : 0); });
  }
  return count;
}

}  // namespace cleave
