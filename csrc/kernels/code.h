#pragma once

#include <memory>
#include <span>

#include "kernels/expression.h"

namespace cleave {

namespace native {
class Loop;
}

/// The instructions of the fused kernels' interpreter. It keeps one block of elements in vector registers, the
/// accumulator, and runs all instructions on it before the next block, so a chain of operators stays out of memory.
enum class Opcode : std::uint8_t {
  // clang-format off
  kLoad, kLoadFloat, kLoadBFloat16, kLoadHalf, kLoadBool,
  kStore, kStoreFloat, kStoreBFloat16, kStoreHalf, kStoreBool,
  kRoundFloat, kRoundBFloat16, kRoundHalf,
  kAdd, kSub, kSubFrom, kMul, kDiv, kDivInto, kAddScaled, kPow, kMinimum, kMaximum, kAtLeast, kAtMost, kClamp,
  kEq, kNe, kLt, kLe, kGt, kGe, kWhere, kNonZero,
  kNeg, kAbs, kSquare, kReciprocal, kSqrt, kRsqrt, kExp, kLog, kTanh, kErf, kSigmoid, kRelu, kGelu, kGeluTanh, kSilu,
  kElu, kSoftplus, kMish, kHardSwish, kHardSigmoid,
  // Frequent pairs as one instruction, which rounds as the two do.
  kLoadAdd, kLoadSub, kLoadMul, kAddMul, kMulAdd, kMulMul, kAddAdd, kBetween,
  // clang-format on
};

struct Instruction {
  Opcode opcode;
  std::uint8_t first = 0;  ///< The slots of the operands beside the accumulator.
  std::uint8_t second = 0;
};

/// The address of a slot's elements, and the bytes between them. With a step of 0, every block reads the same memory.
struct SlotAddress {
  char* data;
  std::int64_t step;
};

inline constexpr std::size_t kMostStreams = 24;
inline constexpr std::size_t kMostSlots = 128;

/// An expression compiled for given input dtypes. Instructions name their operands by slot. The first slots are the
/// streams (the output tensors, then the input tensors that have dimensions); constants and temporaries follow.
struct Code {
  struct Stream {
    c10::ScalarType dtype;
    std::size_t tensor = 0;    ///< For an input, its index among the expression's tensors.
    std::size_t last_use = 0;  ///< The last instruction that touches it, counted before pairs are merged.
  };

  /// A number, or a tensor without dimensions.
  struct Constant {
    std::size_t term;
    c10::ScalarType rounded_to;
    std::uint8_t slot;
  };

  bool wide = false;  ///< Whether the code computes in doubles rather than floats.
  std::vector<Instruction> instructions;
  std::vector<Stream> streams;
  std::size_t outputs = 0;
  std::vector<Constant> constants;
  std::size_t slots = 0;
  std::shared_ptr<const native::Loop> loop{};  ///< The same as machine code, if it has only cheap operators.
};

/// A value's priority in type promotion, lowest first. A number that tracing wrapped in a tensor counts as a number.
enum class Rank : std::uint8_t { kNumber, kNoDimensions, kDimensions };

struct TensorType {
  c10::ScalarType dtype;
  Rank rank = Rank::kDimensions;
  bool operator==(const TensorType&) const = default;
};

/// Compiles an expression. The code follows ATen's type promotion, and rounds each result as ATen would store it.
/// Returns nullopt if an operator would compute in integers or raise, or if the expression is too large.
std::optional<Code> compile(const Expression& expression, std::span<const TensorType> tensors);

}  // namespace cleave
