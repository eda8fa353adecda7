#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace cleave {

/// A recipe lowered to the few operations that the kernels implement. Its dtypes follow from those of its inputs.
struct Expression {
  enum class Op : std::uint8_t {
    // clang-format off
    kTensor, kNumber,
    kAdd, kSub, kMul, kDiv, kAddScaled, kPow, kMinimum, kMaximum, kAtLeast, kAtMost, kClamp,
    kEq, kNe, kLt, kLe, kGt, kGe, kWhere, kCast, kCastLike,
    kNeg, kAbs, kSquare, kReciprocal, kSqrt, kRsqrt, kExp, kLog, kTanh, kErf, kSigmoid, kRelu, kGelu, kGeluTanh, kSilu,
    kElu, kSoftplus, kMish, kHardSwish, kHardSigmoid,
    kNorm,
    // clang-format on
  };

  struct Term {
    Op op;
    /// Earlier terms. The second of a kCastLike only lends its dtype. The third of a kAddScaled multiplies its second.
    std::vector<std::size_t> operands{};
    std::size_t input = 0;  ///< For kTensor, an index into the input tensors. For kNumber, into `numbers`.
    /// For kCast, the target dtype. For kNumber, kLong or kDouble.
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    /// For an in-place operator, the term that it overwrote, and whose shape, strides and dtype it therefore has.
    std::optional<std::size_t> overwrites{};
    bool is_power = false;  ///< It is a special case of `pow`, which ATen uses for all dtypes but float16.
  };

  /// A scalar operand: a literal of the recipe, or else the int or float input with the index `input`.
  struct Number {
    std::optional<double> literal;
    bool is_int = false;
    std::size_t input = 0;
  };

  /// A group norm if `groups` is positive, and otherwise a layer norm over `shape`.
  struct Norm {
    std::size_t term;
    std::optional<std::size_t> weight;  ///< An index into the input tensors, as is `bias`.
    std::optional<std::size_t> bias;
    double epsilon = 0;
    std::vector<std::int64_t> shape{};
    std::int64_t groups = 0;
  };

  std::vector<Term> terms;
  std::vector<Number> numbers;
  std::vector<std::size_t> outputs;
  std::optional<Norm> norm;

  std::size_t add(Term term) {
    terms.push_back(std::move(term));
    return terms.size() - 1;
  }
};

}  // namespace cleave
