#include "shard/rule_builder.h"

#include <algorithm>
#include <ranges>

#include "ir/lists.h"
#include "ir/node_kinds.h"
#include "ir/values.h"

namespace cleave::shard {
namespace {

std::optional<std::size_t> position_of(const jit::Node* node, std::string_view name) {
  const std::optional<int> at = node->schema().argumentIndexWithName(name);
  return at ? std::optional<std::size_t>(*at) : std::nullopt;
}

/// Looks through the `if stride is None` that a scripted function has around a list which it was given.
jit::Value* as_given(jit::Value* list) {
  jit::Node* const node = list->node();
  if (node->kind() == prim::unchecked_cast) {
    return as_given(node->input());
  }
  const jit::Node* const test = node->kind() == prim::If ? node->input()->node() : nullptr;
  const bool is_never_none = test != nullptr && test->kind() == aten::__is__ && test->input(0)->mustNotBeNone() &&
                             test->input(1)->mustBeNone();
  return is_never_none ? as_given(node->blocks()[1]->outputs()[list->offset()]) : list;
}

Entry entry_of(const jit::Node* node) {
  static const auto table = [] {
    std::unordered_map<std::string_view, Entry> entries;
    for (const auto& [entry, operators] : all_entries()) {
      for (const std::string_view name : operators) {
        entries[name] = entry;
      }
    }
    return entries;
  }();
  const jit::Operator* op = node->kind().is_aten() && computes_on_tensors(node) ? node->maybeOperator() : nullptr;
  if (op == nullptr) {
    return nullptr;
  }
  std::string_view name = short_name(node);
  if (op->isC10Op() && std::ranges::count(op->getTags(), at::Tag::inplace_view) > 0) {
    return nullptr;
  }
  if (name.ends_with('_') && !name.ends_with("__")) {  // One that works in place has the rule of the one that does not.
    name.remove_suffix(1);
  }
  if (const auto found = table.find(name); found != table.end()) {
    return found->second;
  }
  const bool is_pointwise = op->isC10Op() && std::ranges::count(op->getTags(), at::Tag::pointwise) > 0;
  return is_pointwise && !node->isNondeterministic() ? pointwise : nullptr;
}

}  // namespace

Entries all_entries() {
  Entries entries;
  for (const Entries& part : {arithmetic_entries(), window_entries(), upsampling_entries(), view_entries()}) {
    entries.insert(entries.end(), part.begin(), part.end());
  }
  return entries;
}

void require(bool is_covered) {
  if (!is_covered) {
    throw NotCovered();
  }
}

std::vector<Slot> tensor_slots(jit::Node* node) {
  std::vector<Slot> slots;
  for (std::size_t input = 0; input < node->inputs().size(); ++input) {
    const jit::Node* maker = node->input(input)->node();
    if (is_tensor(node->input(input)->type())) {
      slots.push_back({input});
    } else if (maker->kind() == prim::ListConstruct && is_tensor(node->input(input)->type()->containedType(0)) &&
               is_argument_list(maker)) {
      for (std::size_t element = 0; element < maker->inputs().size(); ++element) {
        slots.push_back({input, element});
      }
    }
  }
  return slots;
}

jit::Node* maker_of_results(jit::Node* node) {
  const bool is_unpacked = node->next()->kind() == prim::ListUnpack && node->next()->input()->node() == node &&
                           node->outputs().size() == 1 && node->output()->uses().size() == 1;
  return is_unpacked && computes_on_tensors(node) ? node->next() : node;
}

jit::Value*& PieceCall::argument(std::string_view name) {
  return inputs.at(position_of(original, name).value_or(inputs.size()));
}

jit::Node* PieceCall::emit() const {
  jit::Node* call = graph().insertNode(graph().create(kind, inputs, original->outputs().size()));
  for (std::size_t at = 0; at < call->outputs().size(); ++at) {
    call->output(at)->setType(original->output(at)->type());
  }
  return call->setSourceRange(original->sourceRange());
}

bool Rule::has_optional_with(int factor) const {
  return std::ranges::any_of(optionals, [&](const auto& each) { return std::ranges::count(each.second, factor) > 0; });
}

bool has_entry(const jit::Node* node) {
  return entry_of(node) != nullptr;
}

std::optional<Rule> rule_of(jit::Node* node, const Facts& facts) {
  const Entry entry = entry_of(node);
  if (entry == nullptr) {
    return std::nullopt;
  }
  try {
    RuleBuilder builder(node, facts);
    entry(builder);
    return std::move(builder).finish();
  } catch (const NotCovered&) {
    return std::nullopt;
  }
}

RuleBuilder::RuleBuilder(jit::Node* node, const Facts& facts) : node(node), facts_(facts) {
  for (const Slot& slot : tensor_slots(node)) {
    const std::optional<Shape> shape = facts.shape(slot.value(node));
    if (!shape) {
      throw NotCovered();
    }
    rule.operands.push_back({slot, *shape, std::vector(shape->size(), kWhole)});
  }
}

jit::Value* RuleBuilder::argument(std::string_view name) const {
  const std::optional<std::size_t> at = position_of(node, name);
  return at && !node->input(*at)->mustBeNone() ? node->input(*at) : nullptr;
}

Size RuleBuilder::number_of(jit::Value* value) const {
  require(value->type()->kind() == c10::TypeKind::IntType || value->type()->kind() == c10::TypeKind::BoolType);
  const std::optional<Size> number = value->node()->kind() == prim::Constant ? Size::of(value) : facts_.number(value);
  if (!number) {
    throw NotCovered();
  }
  return *number;
}

Size RuleBuilder::number(std::string_view name, std::int64_t otherwise) const {
  jit::Value* const value = argument(name);
  return value == nullptr ? otherwise : number_of(value);
}

std::int64_t RuleBuilder::constant(std::string_view name, std::int64_t otherwise) const {
  require(argument(name) == nullptr || argument(name)->node()->kind() == prim::Constant);
  return number(name, otherwise).known();
}

Shape RuleBuilder::numbers(std::string_view name) const {
  if (argument(name) == nullptr) {
    return {};
  }
  jit::Value* const list = as_given(argument(name));
  if (const std::optional<c10::IValue> constant = jit::toIValue(list); constant && constant->isIntList()) {
    return shape_of(constant->toIntVector());
  }
  if (list->node()->kind() == prim::ListConstruct) {
    return c10::fmap(list->node()->inputs(), [&](jit::Value* each) { return number_of(each); });
  }
  return {number_of(list)};
}

Shape RuleBuilder::per_axis(std::string_view name, std::size_t count, const Shape& otherwise) const {
  Shape given = numbers(name);
  if (given.empty()) {
    given = otherwise;
  }
  require(given.size() == 1 || given.size() == count);
  given.resize(count, Size(given.front()));
  return given;
}

std::size_t RuleBuilder::wrapped(const Size& dim, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  require(dim.is_known() && dim.known() >= -count && dim.known() < count);
  return static_cast<std::size_t>(dim.known() < 0 ? dim.known() + count : dim.known());
}

std::vector<std::size_t> RuleBuilder::dims(std::string_view name) const {
  require(argument(name) != nullptr);
  jit::Node* const maker = argument(name)->node();
  require(is_literal(maker) ||
          (maker->kind() == prim::ListConstruct &&
           std::ranges::all_of(maker->inputs(), [](const jit::Value* each) { return is_literal(each->node()); })));
  const Shape given = numbers(name);
  require(!given.empty());
  return c10::fmap(given, [&](const Size& each) { return wrapped(each, rank()); });
}

const Shape& RuleBuilder::shape(std::size_t input) const {
  const auto found =
      std::ranges::find(rule.operands, input, [](const Rule::Operand& operand) { return operand.slot.input; });
  require(found != rule.operands.end());
  return found->shape;
}

int RuleBuilder::add_factor(Factor factor) {
  rule.factors.push_back(factor);
  return static_cast<int>(rule.factors.size()) - 1;
}

std::vector<int> RuleBuilder::keep_all_but(const std::vector<std::size_t>& whole) {
  std::vector<int> factors(rank());
  for (std::size_t dim = 0; dim < factors.size(); ++dim) {
    factors[dim] = std::ranges::count(whole, dim) > 0 ? kWhole : add_factor();
  }
  return rule.operands.front().factors = factors;
}

std::map<char, int> RuleBuilder::einsum(std::string_view equation, std::size_t first_input) {
  const std::string_view output = equation.substr(equation.find("->") + 2);
  std::map<char, int> letters;
  std::vector<int> leading;  // From the last to the first.
  const auto factors_of = [&](std::string_view word, std::size_t rank) {
    std::vector<int> factors;
    for (const char letter : std::views::reverse(word)) {
      if (letter == '*') {
        for (std::size_t at = 0; factors.size() < rank; ++at) {
          if (at == leading.size()) {
            leading.push_back(add_factor({.broadcasts = true}));
          }
          factors.push_back(leading[at]);
        }
      } else if (letter != '?' && (factors.size() < rank || !word.starts_with('?'))) {
        if (!letters.contains(letter)) {
          const bool is_kept = output.find(letter) != std::string_view::npos;
          letters[letter] = add_factor({.kind = is_kept ? Factor::Kind::kKept : Factor::Kind::kSummed});
        }
        require(std::ranges::count(factors, letters[letter]) == 0);
        rule.factors[letters[letter]].broadcasts |= word.starts_with('?');
        factors.push_back(letters[letter]);
      }
    }
    require(factors.size() == rank);
    std::ranges::reverse(factors);
    return factors;
  };

  std::string undescribed;  // The letters of an optional tensor that may broadcast.
  auto operand = std::ranges::find_if(rule.operands, [&](const auto& each) { return each.slot.input >= first_input; });
  std::size_t input = first_input;
  for (const auto& part : std::views::split(equation.substr(0, equation.find("->")), ',')) {
    const std::string_view word(part.begin(), part.end());
    if (operand != rule.operands.end() && (operand->slot.input == input || operand->slot.element != Slot::kDirect)) {
      operand->factors = factors_of(word, operand->shape.size());
      ++operand;
    } else if (input < node->inputs().size() && holds_tensors(node->input(input)->type()) &&
               !node->input(input)->mustBeNone()) {
      require(word.find('*') == std::string_view::npos);
      if (word.starts_with('?')) {
        undescribed += word;
      } else {
        rule.optionals.emplace_back(input, factors_of(word, word.size()));
      }
    }
    ++input;
  }
  require(std::ranges::all_of(output, [&](char letter) { return letter == '*' || letters.contains(letter); }));
  add_result(factors_of(output, output.starts_with('*') ? leading.size() + output.size() - 1 : output.size()));
  for (const char letter : undescribed) {
    forbid(letters.contains(letter) ? letters[letter] : kWhole);
  }
  return letters;
}

void RuleBuilder::forbid(int factor) {
  for (Rule::Operand& operand : rule.operands) {
    std::ranges::replace(operand.factors, factor, kWhole);
  }
  for (Rule::Result& each : rule.results) {
    std::ranges::replace(each.factors, factor, kWhole);
  }
}

Size RuleBuilder::size_of(int factor) const {
  Size size = 1;
  for (const Rule::Operand& operand : rule.operands) {
    const auto found = std::ranges::find(operand.factors, factor);
    if (factor == kWhole || found == operand.factors.end()) {
      continue;
    }
    const Size& own = operand.shape[found - operand.factors.begin()];
    if (!rule.factors[factor].broadcasts) {
      return own;
    }
    if (!own.is(1) && !own.is_same(size)) {
      size = choose(equal(size, 1), own, size);
    }
  }
  return size;
}

Rule::Result& RuleBuilder::add_result(std::vector<int> factors) {
  Shape shape = c10::fmap(factors, [&](int factor) { return size_of(factor); });
  return add_result(std::move(factors), std::move(shape));
}

Rule::Result& RuleBuilder::add_result(std::vector<int> factors, Shape shape) {
  require(rule.results.size() < result_count());
  jit::Value* const value = maker_of_results(node)->output(rule.results.size());
  require(is_tensor(value->type()));
  return rule.results.emplace_back(Rule::Result{value, std::move(shape), std::move(factors)});
}

std::size_t RuleBuilder::result_count() const {
  return maker_of_results(node)->outputs().size();
}

std::size_t RuleBuilder::axes_in_name() const {
  const std::string_view name = short_name(node);
  return static_cast<std::size_t>(name.at(name.find_first_of("123")) - '0');
}

std::size_t RuleBuilder::keep_channels(std::size_t axes) {
  require(rank() >= axes);
  add_result(keep_all_but(), shape());
  return rank() - axes;
}

void RuleBuilder::set_window(std::size_t dim, const Window& window, const Size& size) {
  const bool is_one_to_one =
      window.kind == Window::Kind::kSlides && window.stride.is(1) && window.padding.is(0) && window.span.is(1);
  if (!is_one_to_one) {
    Factor& factor = rule.factors[result().factors[dim]];
    factor.name = "tile";
    factor.window = window;
  }
  result().shape[dim] = size;
}

Rule RuleBuilder::finish() && {
  // Results that an entry leaves out, such as a pool's indices, must be of no use.
  require(std::ranges::none_of(maker_of_results(node)->outputs().slice(rule.results.size()), &jit::Value::hasUses));
  return std::move(rule);
}

}  // namespace cleave::shard
