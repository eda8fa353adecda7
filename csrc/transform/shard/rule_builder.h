#pragma once

#include <exception>
#include <map>

#include "shard/rule.h"

namespace cleave::shard {

/// An entry of the table throws this for arguments that it does not cover.
struct NotCovered : std::exception {};

void require(bool is_covered);

/// The arguments of a node by their names in its schema, and the rule that an entry of the table makes of them.
class RuleBuilder {
 public:
  RuleBuilder(jit::Node* node, const Facts& facts);

  /// Null if the schema has no such argument, or it is None.
  [[nodiscard]] jit::Value* argument(std::string_view name) const;
  [[nodiscard]] Size number(std::string_view name, std::int64_t otherwise = 0) const;
  [[nodiscard]] std::int64_t constant(std::string_view name, std::int64_t otherwise = 0) const;
  [[nodiscard]] Shape numbers(std::string_view name) const;
  /// One number for each of `count` axes, of an argument that may also have one for all, or none.
  [[nodiscard]] Shape per_axis(std::string_view name, std::size_t count, const Shape& otherwise) const;
  /// The constant dimensions of the first operand that an argument names, counted from zero.
  [[nodiscard]] std::vector<std::size_t> dims(std::string_view name) const;
  [[nodiscard]] std::size_t dim(std::string_view name) const { return dims(name).at(0); }
  static std::size_t wrapped(const Size& dim, std::size_t rank);

  /// Operands are given by their input's position.
  [[nodiscard]] const Shape& shape(std::size_t input = 0) const;
  [[nodiscard]] std::size_t rank(std::size_t input = 0) const { return shape(input).size(); }

  /// The 2 of "max_pool2d".
  [[nodiscard]] std::size_t axes_in_name() const;

  int add_factor(Factor factor = {});
  /// Gives each dimension of the first operand a factor of its own, but for those that stay `whole`.
  std::vector<int> keep_all_but(const std::vector<std::size_t>& whole = {});

  /// Describes the node's inputs from `first_input` on, and its result, as in "*i,oi,o->*o". `*` stands for any leading
  /// dimensions, which broadcast. So do all those of an operand that starts with `?`, which may also lack leading ones.
  /// An input that is None is skipped. A letter that the result lacks is summed. Returns the letters' factors.
  std::map<char, int> einsum(std::string_view equation, std::size_t first_input = 0);
  /// Takes a factor out of all tensors. Call it after their sizes have been worked out.
  void forbid(int factor);

  /// Adds a result with the sizes that the operands have for its factors. Those of whole dimensions are 1.
  Rule::Result& add_result(std::vector<int> factors);
  Rule::Result& add_result(std::vector<int> factors, Shape shape);
  Rule::Result& result() { return rule.results.front(); }
  [[nodiscard]] std::size_t result_count() const;

  /// Starts the rule of an operator that works on each channel's last `axes` dimensions. Returns the first of those.
  std::size_t keep_channels(std::size_t axes);
  /// Gives a dimension of the result its window and its size.
  void set_window(std::size_t dim, const Window& window, const Size& size);

  Rule finish() &&;

  jit::Node* node;
  Rule rule;

 private:
  [[nodiscard]] Size number_of(jit::Value* value) const;
  [[nodiscard]] Size size_of(int factor) const;

  const Facts& facts_;
};

/// The entries of the table.
using Entry = void (*)(RuleBuilder&);
using Entries = std::vector<std::pair<Entry, std::vector<std::string_view>>>;
Entries arithmetic_entries();
Entries window_entries();
Entries upsampling_entries();
Entries view_entries();
Entries all_entries();

/// The entry of each operator that LibTorch tags as pointwise.
void pointwise(RuleBuilder& b);

}  // namespace cleave::shard
