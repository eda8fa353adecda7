#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ir/program.h"

namespace cleave::shard {

/// A whole number that is either known now, or computed when the method runs. Arithmetic on known numbers gives a known
/// number, and on any other it emits nodes at the graph's insertion point. So the same code works out the pieces of the
/// example for the search, and writes the code that works them out for any input.
///
/// A condition is a Size of 1 or 0, and `*` joins two of them.
class Size {
 public:
  Size(std::int64_t known = 0) : known_(known) {}
  /// `value` is an int or a bool.
  static Size of(jit::Value* value);

  [[nodiscard]] bool is_known() const { return value_ == nullptr; }
  [[nodiscard]] bool is(std::int64_t number) const { return is_known() && known_ == number; }
  [[nodiscard]] bool is_same(const Size& other) const { return value_ == other.value_ && known_ == other.known_; }
  [[nodiscard]] std::int64_t known() const;
  [[nodiscard]] jit::Value* emit(jit::Graph& graph) const;

  /// Emits an operator on two numbers, of which at least one is not known.
  static Size emit_operator(c10::Symbol kind, const Size& a, const Size& b, const c10::TypePtr& result);

 private:
  std::int64_t known_ = 0;
  jit::Value* value_ = nullptr;
};

using Shape = std::vector<Size>;

Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator*(const Size& a, const Size& b);

/// These take a divisor below 1 for 1, so that no input makes them raise.
Size floor_div(const Size& a, const Size& b);
Size ceil_div(const Size& a, const Size& b);

Size least(const Size& a, const Size& b);
Size most(const Size& a, const Size& b);
Size clamped(const Size& number, const Size& low, const Size& high);
Size product(std::span<const Size> factors);

Size equal(const Size& a, const Size& b);
Size at_least(const Size& a, const Size& b);
Size choose(const Size& condition, const Size& yes, const Size& no);

Shape shape_of(c10::IntArrayRef sizes);

/// Emits a node with one result. Unlike `Graph::insert`, it takes all the arguments, and searches for no overload.
jit::Value* emit_node(jit::Graph& graph, c10::Symbol kind, c10::ArrayRef<jit::Value*> inputs, const c10::TypePtr& type);
jit::Value* emit_list(jit::Graph& graph, const Shape& numbers);
jit::Value* emit_condition(jit::Graph& graph, const Size& condition);
jit::Value* emit_slice(jit::Value* tensor, std::int64_t dim, const Size& first, const Size& end);

}  // namespace cleave::shard
