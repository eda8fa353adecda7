#pragma once

#include <span>

#include "kernels/expression.h"

namespace cleave {

/// The machine keeps one block of numbers in vector registers, the accumulator, and takes it through all the
/// instructions before it turns to the next block. A chain of operators thus touches no memory between its ends.
enum class Opcode : std::uint8_t {
  // clang-format off
  kLoad, kLoadFloat, kLoadBFloat16, kLoadHalf, kLoadBool,
  kStore, kStoreFloat, kStoreBFloat16, kStoreHalf, kStoreBool,
  kRoundFloat, kRoundBFloat16, kRoundHalf,
  kAdd, kSub, kSubFrom, kMul, kDiv, kDivInto, kAddScaled, kPow, kMinimum, kMaximum, kAtLeast, kAtMost, kClamp,
  kEq, kNe, kLt, kLe, kGt, kGe, kWhere, kNonZero,
  kNeg, kAbs, kSquare, kReciprocal, kSqrt, kRsqrt, kExp, kLog, kTanh, kErf, kSigmoid, kRelu, kGelu, kGeluTanh, kSilu,
  // Frequent pairs as one instruction, which rounds as the two do.
  kLoadAdd, kLoadSub, kLoadMul, kAddMul, kMulAdd, kMulMul, kAddAdd, kBetween,
  // clang-format on
};

struct Instruction {
  Opcode opcode;
  std::uint8_t first = 0;  ///< The slots of the operands beside the accumulator.
  std::uint8_t second = 0;
};

inline constexpr std::size_t kMostStreams = 24;
inline constexpr std::size_t kMostSlots = 128;

/// An expression, for inputs of given dtypes. Its slots are first the streams, which are the outputs and then the
/// inputs that have dimensions, and after those the constants and the temporaries.
struct Code {
  struct Stream {
    c10::ScalarType dtype;
    std::size_t tensor = 0;    ///< For an input, its place among the expression's.
    std::size_t last_use = 0;  ///< The last instruction that touches it, counted before pairs are merged.
  };

  /// A number, or a tensor without dimensions.
  struct Constant {
    std::size_t term;
    c10::ScalarType rounded_to;
    std::uint8_t slot;
  };

  bool wide = false;  ///< It computes in doubles, and otherwise in floats.
  std::vector<Instruction> instructions;
  std::vector<Stream> streams;
  std::size_t outputs = 0;
  std::vector<Constant> constants;
  std::size_t slots = 0;
};

/// How much say a value has in type promotion. A tensor that tracing made of a number counts as a number.
enum class Rank : std::uint8_t { kNumber, kNoDimensions, kDimensions };

struct TensorType {
  c10::ScalarType dtype;
  Rank rank = Rank::kDimensions;
  bool operator==(const TensorType&) const = default;
};

/// Follows ATen's type promotion, and rounds each result to its dtype as ATen would have stored it.
/// Nothing, if an operator would compute in integers or raise, or if the expression is too large.
std::optional<Code> compile(const Expression& expression, std::span<const TensorType> tensors);

}  // namespace cleave
