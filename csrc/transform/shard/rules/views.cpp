// The rules of operators that only rearrange elements.

#include <algorithm>
#include <numeric>

#include "ir/node_kinds.h"
#include "shard/rule_builder.h"

namespace cleave::shard {
namespace {

void in_order(RuleBuilder& b, const std::vector<std::size_t>& order) {
  const std::vector<int> factors = b.keep_all_but();
  b.add_result(c10::fmap(order, [&](std::size_t dim) { return factors[dim]; }));
}

std::vector<std::size_t> all_dims(const RuleBuilder& b) {
  std::vector<std::size_t> dims(b.rank());
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

void permute(RuleBuilder& b) {
  in_order(b, b.dims("dims"));
}

void transpose(RuleBuilder& b) {
  std::vector<std::size_t> order = all_dims(b);
  std::swap(order[b.dim("dim0")], order[b.dim("dim1")]);
  in_order(b, order);
}

void reverse_dims(RuleBuilder& b) {
  std::vector<std::size_t> order = all_dims(b);
  std::ranges::reverse(order);
  in_order(b, order);
}

void unsqueeze(RuleBuilder& b) {
  std::vector<int> factors = b.keep_all_but();
  factors.insert(factors.begin() + RuleBuilder::wrapped(b.constant("dim"), b.rank() + 1), kWhole);
  b.add_result(factors);
}

/// Each result lacks one dimension of the input.
void take_from(RuleBuilder& b) {
  const std::size_t dim = b.dim("dim");
  require(b.dims("dim").size() == 1);
  if (short_name(b.node) == "squeeze") {
    b.rule.applies = equal(b.shape()[dim], 1);
  }
  std::vector<int> factors = b.keep_all_but({dim});
  factors.erase(factors.begin() + static_cast<std::ptrdiff_t>(dim));
  while (b.rule.results.size() < b.result_count()) {
    b.add_result(factors);
  }
}

/// Each result has a part of one dimension, of the given length.
void parts_of(RuleBuilder& b, std::size_t dim, const Shape& lengths) {
  const std::vector<int> factors = b.keep_all_but({dim});
  for (const Size& length : lengths) {
    b.add_result(factors).shape[dim] = length;
  }
}

void slice(RuleBuilder& b) {
  const std::size_t dim = b.dim("dim");
  const auto is = [&](const char* name, std::int64_t number) {
    return b.argument(name) == nullptr || jit::constant_as<std::int64_t>(b.argument(name)) == number;
  };
  if (is("start", 0) && is("end", INT64_MAX) && is("step", 1)) {
    in_order(b, all_dims(b));
    return;
  }
  const Size& size = b.shape()[dim];
  const auto place = [&](const Size& given) { return clamped(given + (size * at_least(-1, given)), 0, size); };
  parts_of(b, dim,
           {ceil_div(most(place(b.number("end", INT64_MAX)) - place(b.number("start")), 0), b.number("step", 1))});
}

void narrow(RuleBuilder& b) {
  parts_of(b, b.dim("dim"), {b.number("length")});
}

void split(RuleBuilder& b) {
  const std::size_t dim = b.dim("dim");
  const char* const name = b.argument("split_size") != nullptr ? "split_size" : "split_sizes";
  const bool by_count = b.argument("chunks") != nullptr;
  if (!by_count && b.argument(name)->type()->kind() == c10::TypeKind::ListType) {
    parts_of(b, dim, b.numbers(name));
    return;
  }
  const Size length = by_count ? ceil_div(b.shape()[dim], b.number("chunks")) : b.number(name);
  Shape lengths(b.result_count(), length);
  require(!lengths.empty());
  lengths.back() = b.shape()[dim] - (length * (std::ssize(lengths) - 1));
  parts_of(b, dim, lengths);
}

void join(RuleBuilder& b) {
  const bool stacks = short_name(b.node) == "stack";
  const std::size_t dim = RuleBuilder::wrapped(b.constant("dim"), b.rank() + (stacks ? 1 : 0));
  std::vector<int> factors = stacks ? b.keep_all_but() : b.keep_all_but({dim});
  Size length = 0;
  for (Rule::Operand& operand : b.rule.operands) {
    require(operand.shape.size() == factors.size() && operand.slot.input == 0);
    operand.factors = factors;
    length = length + (stacks ? 1 : operand.shape[dim]);
  }
  if (stacks) {
    factors.insert(factors.begin() + static_cast<std::ptrdiff_t>(dim), kWhole);
  }
  b.add_result(factors).shape[dim] = length;
}

void expand(RuleBuilder& b) {
  const Shape given = b.numbers("size");
  require(given.size() >= b.rank());
  const std::size_t added = given.size() - b.rank();
  std::vector<int> factors = b.keep_all_but();
  factors.insert(factors.begin(), added, kWhole);
  Shape shape = given;
  for (std::size_t dim = added; dim < given.size(); ++dim) {
    shape[dim] = choose(equal(given[dim], -1), b.shape()[dim - added], given[dim]);
  }
  b.add_result(factors, shape);
  b.rule.adapt = [given](PieceCall& call) {
    Shape own = given;
    own[call.dim] = call.length;
    call.argument("size") = emit_list(call.graph(), own);
  };
}

/// A piece may have gaps that the whole has not, so each is a `reshape`.
void regroup(RuleBuilder& b, const Shape& given) {
  const Size elements = product(b.shape());
  Size others = 1;
  Size open = 0;
  for (const Size& size : given) {
    others = others * choose(equal(size, -1), 1, size);
    open = open + equal(size, -1);
  }
  Shape shape = given;
  for (Size& size : shape) {
    size = choose(equal(size, -1), floor_div(elements, others), size);
    b.rule.applies = b.rule.applies * at_least(size, 1);
  }
  b.rule.applies = b.rule.applies * equal(product(shape), elements) * at_least(1, open);
  b.rule.regroups = true;
  b.add_result(std::vector(shape.size(), kWhole), shape);
  b.rule.adapt = [shape](PieceCall& call) {
    Shape own = shape;
    own[call.dim] = call.length;
    call.kind = aten::reshape;
    call.inputs = {call.inputs[0], emit_list(call.graph(), own)};
  };
}

void reshape(RuleBuilder& b) {
  require(b.argument("dtype") == nullptr);
  regroup(b, b.numbers(b.argument("size") != nullptr ? "size" : "shape"));
}

/// Puts `sizes` in the place of the dimensions from `first` to `last`.
void replace_dims(RuleBuilder& b, std::size_t first, std::size_t last, const Shape& sizes) {
  const std::span<const Size> old = b.shape();
  Shape shape(old.begin(), old.first(first).end());
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  shape.insert(shape.end(), old.subspan(last + 1).begin(), old.end());
  regroup(b, shape);
}

void flatten(RuleBuilder& b) {
  const std::size_t first = b.dim("start_dim");
  const std::size_t last = b.dim("end_dim");
  require(first <= last);
  replace_dims(b, first, last, {product(std::span(b.shape()).subspan(first, last + 1 - first))});
}

void unflatten(RuleBuilder& b) {
  replace_dims(b, b.dim("dim"), b.dim("dim"), b.numbers("sizes"));
}

}  // namespace

Entries view_entries() {
  return {
      {permute, {"permute"}},
      {transpose, {"transpose"}},
      {reverse_dims, {"t", "numpy_T"}},
      {unsqueeze, {"unsqueeze"}},
      {take_from, {"select", "squeeze", "unbind"}},
      {slice, {"slice"}},
      {narrow, {"narrow"}},
      {split, {"split", "split_with_sizes", "chunk"}},
      {join, {"cat", "stack"}},
      {expand, {"expand"}},
      {reshape, {"view", "reshape", "_unsafe_view"}},
      {flatten, {"flatten"}},
      {unflatten, {"unflatten"}},
  };
}

}  // namespace cleave::shard
