#include "shard/size.h"

#include <c10/util/generic_math.h>

#include <algorithm>

namespace cleave::shard {
namespace {

bool are_known(const Size& a, const Size& b) {
  return a.is_known() && b.is_known();
}

Size emit_arithmetic(c10::Symbol kind, const Size& a, const Size& b) {
  return Size::emit_operator(kind, a, b, c10::IntType::get());
}

}  // namespace

Size Size::of(jit::Value* value) {
  if (const std::optional<c10::IValue> constant = jit::toIValue(value)) {
    return constant->isBool() ? static_cast<std::int64_t>(constant->toBool()) : constant->toInt();
  }
  const bool is_flag = value->type()->kind() == c10::TypeKind::BoolType;
  Size size;
  size.value_ = is_flag ? emit_node(*value->owningGraph(), aten::Int, {value}, c10::IntType::get()) : value;
  return size;
}

std::int64_t Size::known() const {
  TORCH_INTERNAL_ASSERT(is_known());
  return known_;
}

jit::Value* Size::emit(jit::Graph& graph) const {
  return is_known() ? graph.insertConstant(known_) : value_;
}

Size Size::emit_operator(c10::Symbol kind, const Size& a, const Size& b, const c10::TypePtr& result) {
  jit::Graph& graph = *(a.is_known() ? b : a).value_->owningGraph();
  return of(emit_node(graph, kind, {a.emit(graph), b.emit(graph)}, result));
}

Size operator+(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return a.known() + b.known();
  }
  if (a.is(0) || b.is(0)) {
    return a.is(0) ? b : a;
  }
  return emit_arithmetic(aten::add, a, b);
}

Size operator-(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return a.known() - b.known();
  }
  if (a.is_same(b)) {
    return 0;
  }
  return b.is(0) ? a : emit_arithmetic(aten::sub, a, b);
}

Size operator*(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return a.known() * b.known();
  }
  if (a.is(0) || b.is(1)) {
    return a;
  }
  return a.is(1) || b.is(0) ? b : emit_arithmetic(aten::mul, a, b);
}

Size floor_div(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return c10::div_floor_integer(a.known(), std::max<std::int64_t>(b.known(), 1));
  }
  return b.is(1) ? a : emit_arithmetic(aten::floordiv, a, most(b, 1));
}

Size ceil_div(const Size& a, const Size& b) {
  return floor_div(a + (b - 1), b);
}

Size least(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return std::min(a.known(), b.known());
  }
  return a.is_same(b) ? a : emit_arithmetic(prim::min, a, b);
}

Size most(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return std::max(a.known(), b.known());
  }
  return a.is_same(b) ? a : emit_arithmetic(prim::max, a, b);
}

Size clamped(const Size& number, const Size& low, const Size& high) {
  return least(most(number, low), high);
}

Size product(std::span<const Size> factors) {
  Size result = 1;
  for (const Size& factor : factors) {
    result = result * factor;
  }
  return result;
}

Size equal(const Size& a, const Size& b) {
  if (a.is_same(b) || are_known(a, b)) {
    return a.is_same(b) ? 1 : 0;
  }
  return Size::emit_operator(aten::eq, a, b, c10::BoolType::get());
}

Size at_least(const Size& a, const Size& b) {
  if (are_known(a, b)) {
    return a.known() >= b.known() ? 1 : 0;
  }
  return Size::emit_operator(aten::ge, a, b, c10::BoolType::get());
}

Size choose(const Size& condition, const Size& yes, const Size& no) {
  if (condition.is_known()) {
    return condition.is(0) ? no : yes;
  }
  return no + (condition * (yes - no));
}

Shape shape_of(c10::IntArrayRef sizes) {
  return {sizes.begin(), sizes.end()};
}

jit::Value* emit_node(jit::Graph& graph, c10::Symbol kind, c10::ArrayRef<jit::Value*> inputs,
                      const c10::TypePtr& type) {
  return graph.insertNode(graph.create(kind, inputs))->output()->setType(type);
}

jit::Value* emit_list(jit::Graph& graph, const Shape& numbers) {
  const std::vector<jit::Value*> values = c10::fmap(numbers, [&](const Size& each) { return each.emit(graph); });
  return graph.insertNode(graph.createList(c10::IntType::get(), values))->output();
}

jit::Value* emit_condition(jit::Graph& graph, const Size& condition) {
  return emit_node(graph, aten::gt, {condition.emit(graph), graph.insertConstant(0)}, c10::BoolType::get());
}

jit::Value* emit_slice(jit::Value* tensor, std::int64_t dim, const Size& first, const Size& end) {
  jit::Graph& graph = *tensor->owningGraph();
  return emit_node(graph, aten::slice,
                   {tensor, graph.insertConstant(dim), first.emit(graph), end.emit(graph), graph.insertConstant(1)},
                   c10::TensorType::get());
}

}  // namespace cleave::shard
