// The numbers that depend on the size of the batch.

#include <algorithm>

#include "ir/node_kinds.h"
#include "ir/values.h"
#include "transform/pipeline/rows/trial.h"

namespace cleave::rows {
namespace {

/// slope * rows + offset
struct Line {
  std::int64_t slope;
  std::int64_t offset;
};

std::optional<std::int64_t> integer_in(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() && value.toTensor().dim() == 0 &&
      c10::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/false)) {
    return value.toTensor().item<std::int64_t>();
  }
  return value.isInt() ? std::optional(value.toInt()) : std::nullopt;
}

std::optional<Line> line_through(const Twin& value) {
  constexpr std::int64_t kLargest = std::int64_t{1} << 60;
  const std::optional<std::int64_t> first = integer_in(value[0]);
  const std::optional<std::int64_t> second = integer_in(value[1]);
  if (!first || !second || std::max(*first, *second) > kLargest || std::min(*first, *second) < -kLargest) {
    return std::nullopt;
  }
  const std::int64_t slope = (*second - *first) / (kTrialRows[1] - kTrialRows[0]);
  return Line{slope, *first - (slope * kTrialRows[0])};
}

/// Whether a - b has one sign for every number of rows from 1 on, so that comparing them always gives the same. With
/// `may_touch`, it may also be 0 at one row.
bool keeps_its_sign(const Twin& a, const Twin& b, bool may_touch = false) {
  if (a[0].isList() && b[0].isList()) {
    const std::size_t count = std::min(a[0].toListRef().size(), b[0].toListRef().size());
    for (std::size_t at = 0; at < count; ++at) {
      if (!keeps_its_sign({a[0].toListRef()[at], a[1].toListRef()[at]}, {b[0].toListRef()[at], b[1].toListRef()[at]})) {
        return false;
      }
    }
    return true;
  }
  const std::optional<Line> left = line_through(a);
  const std::optional<Line> right = line_through(b);
  if (!left || !right) {
    return false;
  }
  const std::int64_t slope = left->slope - right->slope;
  const std::int64_t at_one = slope + left->offset - right->offset;
  return slope == 0 || (at_one == 0 ? may_touch : (at_one > 0) == (slope > 0));
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

}  // namespace

bool counts_rows(const Twin& value) {
  if (value[0].isList() || value[0].isTuple()) {
    const c10::ArrayRef<c10::IValue> first = items_of(value[0]);
    return !std::ranges::equal(first, items_of(value[1]),
                               [](const c10::IValue& a, const c10::IValue& b) { return !counts_rows({a, b}); });
  }
  if (value[0].isGenericDict()) {
    const c10::impl::GenericDict first = value[0].toGenericDict();
    const c10::impl::GenericDict second = value[1].toGenericDict();
    return !std::equal(first.begin(), first.end(), second.begin(), second.end(), [](const auto& a, const auto& b) {
      return !counts_rows({a.key(), b.key()}) && !counts_rows({a.value(), b.value()});
    });
  }
  if (value[0].isObject() && !value[0].isModule()) {
    return counts_rows({c10::ivalue::Tuple::create(value[0].toObjectRef().slots()),
                        c10::ivalue::Tuple::create(value[1].toObjectRef().slots())});
  }
  return integer_in(value[0]) != integer_in(value[1]);
}

RowTest as_comparison(const Call& call) {
  const std::string_view name = call.node->kind().toUnqualString();
  const bool compares = call.inputs.size() == 2 && is_among(name, {"eq", "ne", "lt", "le", "gt", "ge"});
  const std::optional<Line> left = compares ? line_through(call.inputs[0]) : std::nullopt;
  const std::optional<Line> right = compares ? line_through(call.inputs[1]) : std::nullopt;
  if (!left || !right) {
    return nullptr;
  }
  return [name, apart = Line{left->slope - right->slope, left->offset - right->offset}](std::int64_t rows) {
    const std::int64_t difference = (apart.slope * rows) + apart.offset;
    if (difference == 0) {
      return is_among(name, {"eq", "le", "ge"});
    }
    return name == "ne" || name.starts_with(difference < 0 ? 'l' : 'g');
  };
}

bool is_linear_in_rows(const Call& call) {
  const std::string_view name = call.node->kind().toUnqualString();
  const std::span<const Twin> inputs = call.inputs;
  if (is_among(name, {"ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "TupleSlice", "unchecked_cast",
                      "len", "append", "list", "__is__", "__isnot__"})) {
    return true;
  }
  if (inputs[0][0].isList() || inputs[0][0].isTuple()) {
    if (is_among(name, {"eq", "ne"})) {
      return keeps_its_sign(inputs[0], inputs[1]);
    }
    return is_among(name, {"add", "extend"}) || (is_among(name, {"__getitem__", "TupleIndex", "slice"}) &&
                                                 std::ranges::none_of(inputs.subspan(1), counts_rows));
  }
  const std::optional<Line> first = line_through(inputs[0]);
  const std::optional<Line> second = inputs.size() < 2 ? std::nullopt : line_through(inputs[1]);
  if (!first || call.outputs.size() != 1) {
    return false;
  }
  if (is_among(name, {"eq", "ne", "lt", "le", "gt", "ge"})) {
    return keeps_its_sign(inputs[0], inputs[1], is_among(name, {"ge", "lt"}) && second && first->slope > second->slope);
  }
  if (!line_through(call.outputs[0])) {
    return false;
  }
  if (is_among(name, {"NumToTensor", "Int", "IntImplicit", "ScalarImplicit", "detach", "clone", "neg"}) ||
      (name == "to" && !counts_rows(inputs[1]))) {
    return true;
  }
  if (!second || std::ranges::any_of(inputs.subspan(2), counts_rows)) {
    return false;
  }
  if (is_among(name, {"floordiv", "floor_divide", "div", "remainder"})) {
    const bool are_multiples =
        first->offset == 0 && second->offset == 0 && second->slope != 0 && first->slope % second->slope == 0;
    return are_multiples || (second->slope == 0 && second->offset != 0 && first->slope % second->offset == 0 &&
                             first->offset % second->offset == 0);
  }
  if (is_among(name, {"min", "max"})) {
    return keeps_its_sign(inputs[0], inputs[1], /*may_touch=*/true);
  }
  return is_among(name, {"add", "sub", "rsub"}) || (name == "mul" && (first->slope == 0 || second->slope == 0));
}

}  // namespace cleave::rows
