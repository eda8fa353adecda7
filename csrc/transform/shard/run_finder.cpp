// Follows a cut from operator to operator. run_selection.cpp then chooses which of them can form a run.

#include "shard/run_finder.h"

#include <algorithm>
#include <deque>

#include "ir/values.h"
#include "shard/gather.h"
#include "shard/seen_layouts.h"

namespace cleave::shard {
namespace {

using Choice = RunFinder::Choice;

constexpr std::int64_t kLargestGroup = 8;

std::optional<c10::IValue> example_of(const Program& program, const ExampleValues& values, const jit::Value* value) {
  const auto found = values.find(value);
  return found == values.end() ? fixed_contents(program, value) : std::optional(found->second);
}

std::optional<Cut> cut_of(const Shape& shape, std::size_t dim, std::int64_t outer, std::int64_t extent) {
  const std::int64_t size = shape[dim].known();
  return size > 0 && size % (outer * extent) == 0 ? std::optional(Cut{dim, outer, extent, size / (outer * extent)})
                                                  : std::nullopt;
}

/// The same cut, after the elements of `from` have been regrouped as `to`.
std::optional<Cut> regrouped(const Cut& cut, const Shape& from, const Shape& to) {
  const std::int64_t before = (product(std::span(from).first(cut.dim)) * cut.outer).known();
  std::int64_t leading = 1;
  for (std::size_t dim = 0; dim < to.size(); leading *= to[dim++].known()) {
    if (leading * to[dim].known() > before) {
      return before % leading == 0 ? cut_of(to, dim, before / leading, cut.extent.known()) : std::nullopt;
    }
  }
  return std::nullopt;
}

std::optional<Choice> by_factor(const Rule& rule, int id, const Cut& given) {
  if (id == kWhole || rule.factors[id].kind != Factor::Kind::kKept || rule.has_optional_with(id)) {
    return std::nullopt;
  }
  const Factor& factor = rule.factors[id];
  bool is_valid = !factor.window || (factor.window->holds * equal(given.outer * given.inner, 1)).is(1);
  is_valid = is_valid && (!factor.is_ordered || given.outer.is(1));
  const auto cut_in = [&](const auto& tensor) -> std::optional<Cut> {
    const std::size_t dim = std::ranges::find(tensor.factors, id) - tensor.factors.begin();
    if (dim == tensor.factors.size() || (factor.broadcasts && tensor.shape[dim].is(1))) {
      return std::nullopt;
    }
    const Size& extent = factor.window ? tensor.shape[dim] : given.extent;
    const std::optional<Cut> cut =
        cut_of(tensor.shape, dim, given.outer.known(), std::max<std::int64_t>(extent.known(), 1));
    is_valid = is_valid && cut;
    return cut;
  };
  Choice choice{c10::fmap(rule.operands, cut_in), {}};
  for (const Rule::Result& result : rule.results) {
    const std::optional<Cut> cut = cut_in(result);
    if (!cut) {
      return std::nullopt;
    }
    choice.results.push_back(*cut);
  }
  const bool has_operand = std::ranges::any_of(choice.operands, [](const auto& cut) { return cut.has_value(); });
  return is_valid && has_operand ? std::optional(choice) : std::nullopt;
}

std::optional<Choice> from_operand(const Rule& rule, std::size_t operand, const Cut& cut) {
  if (!rule.regroups) {
    return by_factor(rule, rule.operands[operand].factors[cut.dim], cut);
  }
  const std::optional<Cut> result = regrouped(cut, rule.operands[0].shape, rule.results[0].shape);
  return result ? std::optional(Choice{{cut}, {*result}}) : std::nullopt;
}

std::optional<Choice> from_result(const Rule& rule, std::size_t result, const Cut& cut) {
  if (!rule.regroups) {
    return by_factor(rule, rule.results[result].factors[cut.dim], cut);
  }
  const std::optional<Cut> operand = regrouped(cut, rule.results[0].shape, rule.operands[0].shape);
  return operand ? std::optional(Choice{{operand}, {cut}}) : std::nullopt;
}

/// The cuts of a dimension of a rule's first result, finest first. Heads may also go in groups, which share their keys.
std::vector<Cut> cuts_along(const Rule& rule, std::size_t dim) {
  const std::int64_t size = rule.results.front().shape[dim].known();
  const int id = rule.results.front().factors[dim];
  const bool has_groups = id != kWhole && rule.factors[id].name == "head";
  std::vector<Cut> cuts;
  for (std::int64_t group = 1; group <= (has_groups ? kLargestGroup : 1) && group < size; ++group) {
    if (size % group == 0) {
      cuts.push_back({dim, 1, size / group, group});
    }
  }
  return cuts;
}

}  // namespace

RunFinder::RunFinder(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized,
                     const ExampleValues& values, const Timeline& timeline, const DeviceSet& devices)
    : analysis_(analysis), method_(method), timeline_(timeline), nodes_(timeline.items.size()) {
  const std::unordered_set<const jit::Value*> seen = seen_layouts(method.effects);
  const auto is_seen = [&](const jit::Value* result) { return seen.contains(result); };
  for (std::size_t item = 0; item < nodes_.size(); ++item) {
    jit::Node* const node = timeline.items[item].node;
    const Task& task = sized.tasks[timeline.items[item].task];
    if (task.kind == TaskKind::kCompute) {
      if (!task.on_caller && (task.allowed & devices).any() && may_run_on_pieces(analysis, method, node) &&
          std::ranges::none_of(node->outputs(), is_seen)) {
        add_operator(item, values);
      }
    } else if (node != nullptr) {
      add_host_code(item, values);
    }
  }
}

void RunFinder::add_operator(std::size_t item, const ExampleValues& values) {
  jit::Node* const node = timeline_.items[item].node;
  const auto shape = [&](jit::Value* value) -> std::optional<Shape> {
    const c10::IValue example = example_of(method_.program, values, value).value_or(c10::IValue());
    return example.isTensor() && is_plain(example.toTensor()) ? std::optional(shape_of(example.toTensor().sizes()))
                                                              : std::nullopt;
  };
  const auto number = [&](jit::Value* value) -> std::optional<Size> {
    const c10::IValue example = example_of(method_.program, values, value).value_or(c10::IValue());
    if (example.isBool()) {
      return example.toBool() ? 1 : 0;
    }
    return example.isInt() ? std::optional<Size>(example.toInt()) : std::nullopt;
  };
  std::optional<Rule> rule = rule_of(node, {shape, number});
  const auto is_as_in_example = [&](const Rule::Result& result) {
    return std::ranges::equal(result.shape, shape(result.value).value_or(Shape{-1}), &Size::is_same);
  };
  if (!rule || !rule->applies.is(1) || !std::ranges::all_of(rule->results, is_as_in_example)) {
    return;
  }
  Node& own = nodes_[item];
  own.is_in_place = method_.effects.of.at(node).consumes;
  const jit::Value* const viewed = viewed_operand(method_, node);
  for (std::size_t at = 0; at < rule->operands.size(); ++at) {
    const jit::Value* const value = rule->operands[at].slot.value(node);
    const std::optional<std::size_t> source = timeline_.item_of(value->node());
    own.sources.emplace_back();
    if (source && has_rule(*source)) {
      own.sources.back() = {*source, value->offset()};
      nodes_[*source].readers[value->offset()].push_back({item, at});
    }
    if (value == viewed && !own.viewed) {
      own.viewed = at;
    }
  }
  own.readers.resize(rule->results.size());
  for (const Rule::Result& result : rule->results) {
    own.result_bytes += dense_bytes(values.at(result.value).toTensor());
    own.users.push_back(c10::fmap(real_uses(result.value), [&](const jit::Use& use) {
      return timeline_.item_of(ancestor_in(use.user, node->owningBlock())).value_or(nodes_.size() - 1);
    }));
  }
  own.rule = std::move(rule);
}

void RunFinder::add_host_code(std::size_t item, const ExampleValues& values) {
  jit::Node* const node = timeline_.items[item].node;
  const auto has_no_shape = [&](const jit::Value* value) {
    return is_tensor(value->type()) && !method_.effects.host_scalars.contains(value);
  };
  Node& own = nodes_[item];
  if (std::ranges::any_of(node->outputs(), has_no_shape)) {
    return;
  }
  own.trace = trace_host_code(method_, node, [&](const jit::Value* condition) {
    const std::optional<c10::IValue> example = example_of(method_.program, values, condition);
    return example ? example->toOptional<bool>() : std::nullopt;
  });
  if (!own.trace) {
    return;
  }
  const auto note_inputs = [&](const jit::Node* user) {
    for (const jit::Value* input : user->inputs()) {
      const std::optional<std::size_t> source = timeline_.item_of(input->node());
      if (source && has_rule(*source)) {
        (asks_for_shape(user) ? own.queried : own.needed).push_back(*source);
      }
    }
  };
  for (const Trace::Line& line : own.trace->lines) {
    if (line.kind == Trace::Line::Kind::kNode) {
      std::ranges::for_each(nodes_in(line.node), note_inputs);
    } else {
      note_inputs(line.node->blocks()[line.is_taken ? 0 : 1]->return_node());
    }
  }
}

RunFinder::Spread RunFinder::spread_from(std::size_t item, Choice choice, std::size_t first, std::size_t last) const {
  Spread spread{{item, std::move(choice)}};
  const auto is_open = [&](std::size_t other) {
    return timeline_.place[other] >= first && timeline_.place[other] <= last && !spread.contains(other);
  };
  // What leads to an operator goes first, as the operator has no use for any other cut of it.
  for (std::deque<std::size_t> pending{item}; !pending.empty();) {
    const std::size_t next = pending.front();
    pending.pop_front();
    const Node& node = nodes_[next];
    const Choice& own = spread.at(next);
    for (std::size_t at = 0; at < own.operands.size(); ++at) {
      const std::optional<End>& source = node.sources[at];
      const std::optional<Cut>& cut = own.operands[at];
      if (source && cut && is_open(source->item)) {
        if (std::optional<Choice> theirs = from_result(rule_at(source->item), source->tensor, *cut)) {
          spread[source->item] = *std::move(theirs);
          pending.push_front(source->item);
        }
      }
    }
    for (std::size_t at = 0; at < own.results.size(); ++at) {
      for (const End& reader : node.readers[at]) {
        std::optional<Choice> theirs =
            is_open(reader.item) ? from_operand(rule_at(reader.item), reader.tensor, own.results[at]) : std::nullopt;
        if (theirs) {
          spread[reader.item] = *std::move(theirs);
          pending.push_back(reader.item);
        }
      }
    }
  }
  return spread;
}

std::vector<RunFinder::Spread> RunFinder::spreads(std::size_t item, std::size_t first, std::size_t last) const {
  std::vector<std::size_t> starts{item};
  for (const End& reader : nodes_[item].readers.front()) {  // It may part the batch from the tokens again.
    if (rule_at(reader.item).regroups && timeline_.place[reader.item] <= last) {
      starts.push_back(reader.item);
    }
  }
  std::vector<Spread> found;
  for (const std::size_t start : starts) {
    const Rule& rule = rule_at(start);
    for (std::size_t dim = 0; dim < rule.results.front().shape.size(); ++dim) {
      for (const Cut& cut : cuts_along(rule, dim)) {
        if (std::optional<Choice> choice = from_result(rule, 0, cut)) {
          found.push_back(spread_from(start, *std::move(choice), first, last));
        }
      }
    }
  }
  std::erase_if(found, [&](const Spread& spread) { return !spread.contains(item); });
  return found;
}

Marks RunFinder::marks_of(std::size_t item, const Choice& choice, const std::vector<std::size_t>& members) const {
  const bool starts_run = std::ranges::none_of(nodes_[item].sources, [&](const std::optional<End>& source) {
    return source && std::ranges::count(members, source->item) > 0;
  });
  const Rule& rule = rule_at(item);
  Marks marks;
  for (std::size_t at = 0; at < rule.operands.size(); ++at) {
    const std::optional<Cut>& cut = choice.operands[at];
    marks.operands.push_back({rule.operands[at].shape.size(), cut ? std::optional(cut->dim) : std::nullopt});
    if (cut && starts_run) {
      marks.operands.back().inner = cut->inner.known();
    }
  }
  for (std::size_t at = 0; at < rule.results.size(); ++at) {
    marks.results.push_back({rule.results[at].shape.size(), choice.results[at].dim});
  }
  return marks;
}

Plan::Chunking::Member RunFinder::describe(const Spread& spread, const Found& found, std::size_t item) const {
  const std::optional<Trace>& trace = nodes_[item].trace;
  return {analysis_.graph.tasks[timeline_.items[item].task].name,
          trace ? trace->decisions() : marks_of(item, spread.at(item), found.members).text()};
}

}  // namespace cleave::shard
