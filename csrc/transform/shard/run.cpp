#include "shard/run.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "support/disjoint_sets.h"
#include "support/text.h"

namespace cleave::shard {
namespace {

std::string text_of(const std::vector<Marks::Mark>& marks) {
  std::vector<std::string> words;
  for (const auto& [rank, dim, inner] : marks) {
    words.emplace_back(rank, '.');
    if (dim) {
      words.back().replace(*dim, 1, inner == 1 ? "x" : fmt::format("x{}", inner));
    }
  }
  return fmt::to_string(fmt::join(words, ","));
}

std::vector<Marks::Mark> marks_in(std::string_view text) {
  std::vector<Marks::Mark> marks{{0, {}}};
  while (!text.empty()) {
    const char letter = text.front();
    text.remove_prefix(1);
    if (letter == ',') {
      marks.push_back({0, {}});
    } else if (letter == 'x') {
      marks.back().dim = marks.back().rank++;
      const std::string_view digits = text.substr(0, text.find_first_of(".,x"));
      marks.back().inner = std::max<std::int64_t>(parse_integer(digits).value_or(1), 1);
      text.remove_prefix(digits.size());
    } else {
      ++marks.back().rank;
    }
  }
  return marks;
}

std::optional<std::size_t> dim_with(const std::vector<int>& factors, int factor) {
  const auto found = std::ranges::find(factors, factor);
  return factor == kWhole || found == factors.end() ? std::nullopt
                                                    : std::optional<std::size_t>(found - factors.begin());
}

/// The rows of its operand that a window step reads. The operand has `extent` rows, and the result `size`.
Rows read_through(const Window& window, const Size& extent, const Size& size, const Rows& made,
                  Run::Trip::Detail& detail) {
  const Size& stride = window.stride;
  if (window.kind == Window::Kind::kResamples) {
    const auto back = [&](const Size& row) { return clamped(floor_div((row - 1) * extent, size) - 1, 0, extent - 1); };
    detail.input_first = back(made.first);
    detail.origin = made.first;
    return {detail.input_first, least(ceil_div((made.end + 1) * extent, size) + 2, extent), back(made.next)};
  }
  if (window.kind == Window::Kind::kSpreads) {
    const auto back = [&](const Size& row) { return clamped(floor_div(row - window.before, stride), 0, extent - 1); };
    const Size first = back(made.first);
    detail.input_first = first;
    detail.origin = first * stride;
    return {first, clamped(ceil_div(made.end + window.after, stride), first + 1, extent), back(made.next)};
  }
  // A piece at an edge is padded on both sides, so it starts where a window of the whole would, and is cropped. Any
  // other piece has real rows in place of the padding.
  const auto origin_of = [&](const Size& row) {
    return clamped(row - ceil_div(window.padding, stride), 0, floor_div(extent - 1, stride));
  };
  const Size origin = origin_of(made.first);
  const Size first = origin * stride;
  const Size exact_first = (made.first * stride) - window.padding;
  const Size exact_end = (made.end * stride) + (window.span - window.padding - stride);
  const Size is_inside = window.padding.is(0) ? 0 : at_least(least(exact_first, extent - exact_end), 0);
  detail.input_first = choose(is_inside, exact_first, first);
  detail.origin = choose(is_inside, made.first, origin);
  detail.padding = choose(is_inside, 0, window.padding);
  // Rows that no window covers are made too, as making them may raise.
  const Size end = choose(at_least(made.end, size), extent, exact_end + most(stride - window.span, 0));
  return {first, clamped(end, first + 1, extent), origin_of(made.next) * stride};
}

/// Whether two pieces of a window's result never read the same row.
bool never_overlaps(const Window& window) {
  return window.kind == Window::Kind::kSlides && window.padding.is(0) &&
         (window.span.is(1) || window.span.is_same(window.stride));
}

}  // namespace

std::string Marks::text() const {
  return text_of(operands) + "->" + text_of(results);
}

std::optional<Marks> Marks::parse(std::string_view text) {
  const std::size_t arrow = text.find("->");
  if (arrow == std::string_view::npos) {
    return std::nullopt;
  }
  Marks marks{marks_in(text.substr(0, arrow)), marks_in(text.substr(arrow + 2))};
  return marks.text() == text ? std::optional(marks) : std::nullopt;
}

const Window* Run::Step::window() const {
  if (factor == kWhole) {
    return nullptr;
  }
  const std::optional<Window>& own = rule.factors[factor].window;
  return own ? &*own : nullptr;
}

Cut Run::cut_within(const Size& size, std::size_t dim, const Size& outer, const Size& extent) {
  const Size inner = floor_div(size, outer * extent);
  demand(equal(outer * extent * inner, size));
  return {dim, outer, extent, inner};
}

/// Sets `shared` to the cut that the operands have in common.
bool Run::add_inputs(Step& step, const Marks& marks, Cut& shared) {
  const Rule& rule = step.rule;
  const Factor factor = step.factor == kWhole ? Factor() : rule.factors[step.factor];
  Shape sizes;
  for (std::size_t at = 0; at < rule.operands.size(); ++at) {
    const Rule::Operand& operand = rule.operands[at];
    const std::optional<std::size_t> dim = marks.operands[at].dim;
    const std::optional<std::size_t> own = rule.regroups ? dim : dim_with(operand.factors, step.factor);
    const auto made = made_.find(operand.slot.value(step.node));
    const Made source = made == made_.end() ? Made() : made->second;
    if (marks.operands[at].rank != operand.shape.size() || (dim != own && (dim || !factor.broadcasts)) ||
        (source.step != kOutside && steps[source.step].results[source.result].dim != dim)) {
      return false;
    }
    if (dim) {
      sizes.push_back(operand.shape[*dim]);
      step.inputs.push_back(
          {at, source.step == kOutside ? Cut{*dim} : steps[source.step].results[source.result], source});
    } else if (own) {
      demand(equal(operand.shape[*own], 1));
    }
  }
  if (sizes.empty()) {
    return false;
  }
  const auto inner = std::ranges::find_if(step.inputs, [](const auto& input) { return input.source.step != kOutside; });
  if (inner == step.inputs.end()) {
    shared.inner = marks.operands[step.inputs.front().operand].inner;
    shared.extent = floor_div(sizes.front(), shared.inner);
    demand(equal(shared.extent * shared.inner, sizes.front()));
  } else {
    shared = inner->cut;
  }
  demand(factor.is_ordered ? equal(shared.outer, 1) : 1);
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    Cut& cut = step.inputs[at].cut;
    if (step.inputs[at].source.step == kOutside) {
      cut = factor.grouped ? cut_within(sizes[at], cut.dim, 1, shared.extent)
                           : Cut{cut.dim, 1, shared.extent, shared.inner};
    }
    demand(equal(cut.outer, shared.outer) * equal(cut.extent, shared.extent));
    demand(factor.grouped ? 1 : equal(sizes[at], sizes.front()));
  }
  return true;
}

bool Run::add_results(Step& step, const Marks& marks, const Cut& shared) {
  const Step::Input& input = step.inputs.front();
  const Shape& given = step.rule.operands[input.operand].shape;
  for (std::size_t at = 0; at < step.rule.results.size(); ++at) {
    const Rule::Result& result = step.rule.results[at];
    const std::optional<std::size_t> dim = marks.results[at].dim;
    if (!dim || marks.results[at].rank != result.shape.size() || result.factors[*dim] != step.factor) {
      return false;
    }
    const Size& size = result.shape[*dim];
    if (const Window* window = step.window()) {
      demand(window->holds * equal(shared.outer * shared.inner, 1) * at_least(shared.extent, 1));
      step.results.push_back({.dim = *dim, .extent = size});
    } else if (step.rule.regroups) {
      const Size before = product(std::span(given).first(input.cut.dim)) * shared.outer;
      const Size leading = product(std::span(result.shape).first(*dim));
      const Size outer = before.is_same(leading) ? 1 : floor_div(before, leading);
      demand(equal(outer * leading, before));
      step.results.push_back(cut_within(size, *dim, outer, shared.extent));
    } else {
      demand(equal(size, given[input.cut.dim]));
      step.results.push_back({*dim, shared.outer, shared.extent, input.cut.inner});
    }
    if (step.window() != nullptr || input.source.step == kOutside) {
      demand(at_least(size, 1));
    }
    made_[result.value] = {steps.size(), at};
  }
  return true;
}

bool Run::add(jit::Node* node, Rule rule, const Marks& marks) {
  if (marks.operands.size() != rule.operands.size() || marks.results.size() != rule.results.size()) {
    return false;
  }
  const std::size_t dim = marks.results.front().dim.value_or(SIZE_MAX);
  if (dim >= rule.results.front().factors.size()) {
    return false;
  }
  const int factor = rule.results.front().factors[dim];
  Step step{node, std::move(rule), factor};
  demand(step.rule.applies);
  Cut shared;
  if ((factor == kWhole) != step.rule.regroups || step.rule.has_optional_with(factor) ||
      !add_inputs(step, marks, shared) || !add_results(step, marks, shared)) {
    return false;
  }
  steps.push_back(std::move(step));
  return true;
}

/// For each step, a number that it shares with all those whose results have the same rows.
std::vector<std::size_t> Run::scales() const {
  DisjointSets sets(steps.size());
  for (std::size_t at = 0; at < steps.size(); ++at) {
    for (const Step::Input& input : steps[at].inputs) {
      if (input.source.step != kOutside && steps[at].window() == nullptr) {
        sets.join(at, input.source.step);
      }
    }
  }
  std::vector<std::size_t> scale(steps.size());
  for (std::size_t at = 0; at < steps.size(); ++at) {
    scale[at] = sets.find(at);
  }
  return scale;
}

bool Run::finish(const std::vector<jit::Value*>& whole) {
  const std::vector<std::size_t> scale = scales();
  std::unordered_map<std::size_t, std::size_t> rows_by_scale;
  const auto want = [&](std::size_t step, std::size_t rows) {
    if (std::ranges::count(steps[step].demands, rows) == 0) {
      steps[step].demands.push_back(rows);
    }
  };
  for (const jit::Value* value : whole) {
    const Made source = made_.at(value);
    outputs.push_back({source, rows_by_scale.try_emplace(scale[source.step], rows_by_scale.size()).first->second});
    want(source.step, outputs.back().rows);
    demand(equal(steps[source.step].results[source.result].outer, 1));
  }
  std::vector<bool> overlaps(rows_by_scale.size(), false);
  for (Step& step : std::views::reverse(steps)) {
    if (step.demands.empty()) {
      return false;
    }
    step.keeps_tail = step.demands.size() > 1 || overlaps[step.demands.front()];
    step.makes = step.demands.front();
    if (step.keeps_tail) {
      demand(equal(step.results.front().outer, 1));
      step.makes = overlaps.size();
      overlaps.push_back(false);
    }
    step.reads = step.makes;
    if (const Window* window = step.window()) {
      step.reads = overlaps.size();
      overlaps.push_back(!never_overlaps(*window));
    }
    for (const Step::Input& input : step.inputs) {
      if (input.source.step != kOutside) {
        want(input.source.step, step.reads);
      }
    }
  }
  row_count_ = overlaps.size();
  return !outputs.empty();
}

const Size& Run::extent() const {
  return steps[outputs.back().source.step].results.front().extent;
}

bool Run::has_windows() const {
  return std::ranges::any_of(steps, &Step::window);
}

Run::Trip Run::trip(const Size& first, const Size& end, const std::function<Size(std::size_t)>& done) const {
  Trip trip{std::vector<Rows>(row_count_), std::vector<Trip::Detail>(steps.size())};
  for (const Output& output : outputs) {
    if (output.rows == outputs.back().rows) {
      trip.rows[output.rows] = {first, end, end};
      continue;
    }
    const Size& own = steps[output.source.step].results.front().extent;
    const Size last = ceil_div(end * own, extent()) - 1;
    trip.rows[output.rows] = {least(ceil_div(first * own, extent()), last), last + 1, last};
  }
  for (std::size_t at = steps.size(); at-- > 0;) {
    const Step& step = steps[at];
    Trip::Detail& detail = trip.steps[at];
    if (step.keeps_tail) {
      Rows wanted = trip.rows[step.demands.front()];
      for (const std::size_t other : step.demands) {
        const Rows& rows = trip.rows[other];
        wanted = {least(wanted.first, rows.first), most(wanted.end, rows.end), least(wanted.next, rows.next)};
      }
      const Size last = wanted.end - 1;  // No operator takes an empty piece, so a step may make its last row again.
      trip.rows[step.makes] = {least(done(at), last), wanted.end, last};
      detail.buffer_first = least(wanted.first, trip.rows[step.makes].first);
      detail.tail_first = least(wanted.next, last);
    }
    if (const Window* window = step.window()) {
      trip.rows[step.reads] = read_through(*window, step.inputs.front().cut.extent, step.results.front().extent,
                                           trip.rows[step.makes], detail);
    }
  }
  return trip;
}

}  // namespace cleave::shard
