#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace cleave {

/// What a recipe computes, in the few operations that the kernels have. Its dtypes follow from those of its inputs.
struct Expression {
  enum class Op : std::uint8_t {
    // clang-format off
    kTensor, kNumber,
    kAdd, kSub, kMul, kDiv, kAddScaled, kPow, kMinimum, kMaximum, kAtLeast, kAtMost, kClamp,
    kEq, kNe, kLt, kLe, kGt, kGe, kWhere, kCast, kCastLike,
    kNeg, kAbs, kSquare, kReciprocal, kSqrt, kRsqrt, kExp, kLog, kTanh, kErf, kSigmoid, kRelu, kGelu, kGeluTanh, kSilu,
    kNorm,
    // clang-format on
  };

  struct Term {
    Op op;
    /// Earlier terms. The second of a kCastLike only lends its dtype. The third of a kAddScaled multiplies its second.
    std::vector<std::size_t> operands{};
    std::size_t input = 0;  ///< Of a tensor or a number.
    /// What a cast makes. A number has kLong or kDouble.
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    /// The term that this one overwrote in the model, and whose shape, strides and dtype it therefore has.
    std::optional<std::size_t> overwrites{};
    bool is_power = false;  ///< It stands for `pow`, as ATen has it for all dtypes but float16.
  };

  /// A number that the recipe holds, or else one of its inputs.
  struct Number {
    std::optional<double> literal;
    bool is_int = false;
    std::size_t input = 0;
  };

  /// A layer norm over `shape`, or else a group norm.
  struct Norm {
    std::size_t term;
    std::optional<std::size_t> weight;  ///< Among the tensors.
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
