#include <algorithm>
#include <map>

#include "kernels/code.h"
#include "kernels/native/loop.h"
#include "kernels/typing.h"

namespace cleave {
namespace {

using Op = Expression::Op;
using c10::ScalarType;

constexpr std::size_t kNoValue = SIZE_MAX;

/// The variant for `dtype` of a float load, store or rounding. `Opcode` lists the variants of each in this order.
Opcode for_dtype(Opcode of_float, ScalarType dtype) {
  constexpr std::array kOrder{c10::kFloat, c10::kBFloat16, c10::kHalf, c10::kBool};
  return static_cast<Opcode>(static_cast<int>(of_float) + (std::ranges::find(kOrder, dtype) - kOrder.begin()));
}

Opcode opcode_of(Op op) {
  static const std::map<Op, Opcode> kBinary{
      // clang-format off
      {Op::kAdd, Opcode::kAdd}, {Op::kSub, Opcode::kSub}, {Op::kMul, Opcode::kMul}, {Op::kDiv, Opcode::kDiv},
      {Op::kPow, Opcode::kPow}, {Op::kMinimum, Opcode::kMinimum}, {Op::kMaximum, Opcode::kMaximum},
      {Op::kAtLeast, Opcode::kAtLeast}, {Op::kAtMost, Opcode::kAtMost}, {Op::kEq, Opcode::kEq}, {Op::kNe, Opcode::kNe},
      {Op::kLt, Opcode::kLt}, {Op::kLe, Opcode::kLe}, {Op::kGt, Opcode::kGt}, {Op::kGe, Opcode::kGe},
      {Op::kWhere, Opcode::kWhere}, {Op::kAddScaled, Opcode::kAddScaled}, {Op::kClamp, Opcode::kClamp},
      // clang-format on
  };
  constexpr int kToUnary = static_cast<int>(Opcode::kNeg) - static_cast<int>(Op::kNeg);
  static_assert(static_cast<int>(Op::kHardSigmoid) + kToUnary == static_cast<int>(Opcode::kHardSigmoid));
  return op >= Op::kNeg ? static_cast<Opcode>(static_cast<int>(op) + kToUnary) : kBinary.at(op);
}

/// The instruction that does the same with its second operand in the accumulator.
std::optional<Opcode> mirrored(Opcode opcode) {
  static const std::map<Opcode, Opcode> kMirrored{
      // clang-format off
      {Opcode::kAdd, Opcode::kAdd}, {Opcode::kSub, Opcode::kSubFrom}, {Opcode::kMul, Opcode::kMul},
      {Opcode::kDiv, Opcode::kDivInto}, {Opcode::kEq, Opcode::kEq}, {Opcode::kNe, Opcode::kNe},
      {Opcode::kLt, Opcode::kGt}, {Opcode::kLe, Opcode::kGe}, {Opcode::kGt, Opcode::kLt}, {Opcode::kGe, Opcode::kLe},
      // clang-format on
  };
  const auto found = kMirrored.find(opcode);
  return found == kMirrored.end() ? std::nullopt : std::optional(found->second);
}

/// Whether a result is one of its operands, or 0 or 1, and so needs no rounding.
bool is_exact(Op op) {
  return (op >= Op::kMinimum && op <= Op::kWhere) || op == Op::kNeg || op == Op::kAbs || op == Op::kRelu;
}

std::vector<Instruction> merge_pairs(const std::vector<Instruction>& instructions) {
  using enum Opcode;
  static const std::map<std::pair<Opcode, Opcode>, Opcode> kPairs{
      // clang-format off
      {{kLoad, kAdd}, kLoadAdd}, {{kLoad, kSub}, kLoadSub}, {{kLoad, kMul}, kLoadMul}, {{kAdd, kMul}, kAddMul},
      {{kMul, kAdd}, kMulAdd}, {{kMul, kMul}, kMulMul}, {{kAdd, kAdd}, kAddAdd}, {{kAtLeast, kAtMost}, kBetween},
      // clang-format on
  };
  std::vector<Instruction> merged;
  for (const Instruction& next : instructions) {
    const auto pair = merged.empty() ? kPairs.end() : kPairs.find({merged.back().opcode, next.opcode});
    if (pair == kPairs.end()) {
      merged.push_back(next);
    } else {
      merged.back() = {pair->second, merged.back().first, next.first};
    }
  }
  return merged;
}

class Compiler {
 public:
  Compiler(const Expression& expression, std::vector<TermType> types)
      : expression_(expression), types_(std::move(types)), values_of_(types_.size(), kNoValue) {}

  std::optional<Code> run() && {
    lay_out_streams();
    for (std::size_t term = 0; term < types_.size(); ++term) {
      if (!is_input(term)) {
        add_operation(term);
        add_stores(term);
      }
    }
    choose_operands();
    emit();
    code_.instructions = merge_pairs(code_.instructions);
    if (code_.streams.size() > kMostStreams || code_.slots > kMostSlots) {
      return std::nullopt;
    }
    code_.loop = native::Loop::of(code_);
    return std::move(code_);
  }

 private:
  /// An instruction's result or, without an opcode, a slot's initial content. `values_` is in execution order.
  struct Value {
    std::optional<Opcode> opcode{};
    std::vector<std::size_t> operands{};  ///< The first must be in the accumulator.
    std::size_t stream = 0;               ///< For a load or a store.
    std::optional<std::size_t> slot{};
    std::size_t last_read = 0;  ///< The index of the last value that reads this one from its slot.
  };

  [[nodiscard]] bool is_input(std::size_t term) const { return expression_.terms[term].operands.empty(); }
  [[nodiscard]] bool is_stream(std::size_t term) const {
    return is_input(term) && types_[term].rank == Rank::kDimensions;
  }
  [[nodiscard]] ScalarType native() const { return code_.wide ? c10::kDouble : c10::kFloat; }

  void lay_out_streams() {
    for (const std::size_t output : expression_.outputs) {
      code_.streams.push_back({types_[output].dtype});
    }
    code_.outputs = code_.streams.size();
    for (std::size_t term = 0; term < types_.size(); ++term) {
      if (is_stream(term)) {
        stream_of_[term] = code_.streams.size();
        code_.streams.push_back({types_[term].dtype, expression_.terms[term].input});
      }
      const bool is_double = types_[term].dtype == c10::kDouble || types_[term].computed_in == c10::kDouble;
      code_.wide = code_.wide || (is_double && (!is_input(term) || is_stream(term)));
    }
    code_.slots = code_.streams.size();
  }

  std::size_t add(Value value) {
    values_.push_back(std::move(value));
    return values_.size() - 1;
  }

  std::size_t rounded(std::size_t value, ScalarType dtype) {
    if (dtype == c10::kBool) {
      return add({Opcode::kNonZero, {value}});
    }
    return dtype == native() ? value : add({for_dtype(Opcode::kRoundFloat, dtype), {value}});
  }

  std::size_t operand(std::size_t term, ScalarType dtype) {
    const ScalarType own = types_[term].dtype;
    if (is_input(term) && !is_stream(term)) {
      code_.constants.push_back({term, dtype, static_cast<std::uint8_t>(code_.slots)});
      return add({.slot = code_.slots++});
    }
    if (values_of_[term] == kNoValue) {
      const std::size_t stream = stream_of_.at(term);
      values_of_[term] =
          own == native() ? add({.slot = stream}) : add({for_dtype(Opcode::kLoadFloat, own), {}, stream});
    }
    return c10::promoteTypes(own, dtype) == dtype ? values_of_[term] : rounded(values_of_[term], dtype);
  }

  void add_operation(std::size_t term) {
    const Op op = expression_.terms[term].op;
    const std::vector<std::size_t>& operands = expression_.terms[term].operands;
    const TermType& type = types_[term];
    if (op == Op::kCast || op == Op::kCastLike) {
      values_of_[term] = operand(operands[0], type.dtype);
      return;
    }
    Value value{opcode_of(op)};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      // ATen keeps a scalar factor or divisor as a float when it computes for a narrower dtype.
      const bool stays_float =
          i == 1 && (op == Op::kMul || op == Op::kDiv) && is_input(operands[i]) && !is_stream(operands[i]);
      const ScalarType dtype = stays_float ? c10::promoteTypes(type.computed_in, c10::kFloat) : type.computed_in;
      value.operands.push_back(operand(operands[i], dtype));
    }
    std::size_t raw = add(std::move(value));
    if (c10::elementSize(type.dtype) == 2 && !is_exact(op)) {  // ATen computes in float, also beside doubles.
      raw = rounded(raw, c10::kFloat);
    }
    const auto reads_it = [&](const Expression::Term& each) { return std::ranges::count(each.operands, term) > 0; };
    // A result that only a store reads needs no rounding instruction, as the store rounds it.
    values_of_[term] =
        is_exact(op) || std::ranges::none_of(expression_.terms, reads_it) ? raw : rounded(raw, type.dtype);
  }

  void add_stores(std::size_t term) {
    for (std::size_t output = 0; output < code_.outputs; ++output) {
      if (const ScalarType dtype = types_[term].dtype; expression_.outputs[output] == term) {
        add({dtype == native() ? Opcode::kStore : for_dtype(Opcode::kStoreFloat, dtype), {values_of_[term]}, output});
      }
    }
  }

  static bool is_store(Opcode opcode) { return opcode >= Opcode::kStore && opcode <= Opcode::kStoreBool; }

  /// Swaps operands so that the first is already in the accumulator where possible, and sets each value's `last_read`.
  void choose_operands() {
    std::size_t held = kNoValue;
    for (std::size_t at = 0; at < values_.size(); ++at) {
      auto& [opcode, operands, stream, slot, last_read] = values_[at];
      if (!opcode) {
        continue;
      }
      if (opcode == Opcode::kMul && operands[0] == operands[1]) {
        opcode = Opcode::kSquare;
        operands.pop_back();
      } else if (const auto other = mirrored(*opcode); other && operands[0] != held && operands[1] == held) {
        opcode = other;
        std::swap(operands[0], operands[1]);
      }
      for (std::size_t i = 0; i < operands.size(); ++i) {
        if (i > 0 || operands[i] != held) {
          values_[operands[i]].last_read = at;
        }
      }
      held = is_store(opcode.value_or(Opcode::kLoad)) ? operands[0] : at;
    }
  }

  void emit(Opcode opcode, std::size_t first = 0, std::size_t second = 0) {
    code_.instructions.push_back({opcode, static_cast<std::uint8_t>(first), static_cast<std::uint8_t>(second)});
  }

  /// Returns `slot`. If it is a stream, records the next instruction to be emitted as its last use.
  std::size_t touch(std::size_t slot) {
    if (slot < code_.streams.size()) {
      code_.streams[slot].last_use = code_.instructions.size();
    }
    return slot;
  }

  std::size_t slot_of(std::size_t value) { return touch(values_[value].slot.value_or(0)); }

  void emit() {
    std::size_t held = kNoValue;
    std::multimap<std::size_t, std::size_t> temporaries;  // Slots, by when they are free again.
    for (std::size_t at = 0; at < values_.size(); ++at) {
      auto& [opcode, operands, stream, slot, last_read] = values_[at];
      if (!opcode) {
        continue;
      }
      if (!operands.empty() && operands[0] != held) {
        emit(Opcode::kLoad, slot_of(operands[0]));
      }
      if (operands.empty() || is_store(*opcode)) {
        emit(*opcode, touch(stream));
      } else {
        emit(*opcode, operands.size() > 1 ? slot_of(operands[1]) : 0, operands.size() > 2 ? slot_of(operands[2]) : 0);
      }
      held = is_store(*opcode) ? operands[0] : at;
      if (last_read > 0) {
        const bool reuses = !temporaries.empty() && temporaries.begin()->first <= at;
        const std::size_t own = reuses ? temporaries.extract(temporaries.begin()).mapped() : code_.slots++;
        temporaries.emplace(last_read, own);
        slot = own;
        emit(Opcode::kStore, own);
      }
    }
  }

  const Expression& expression_;
  std::vector<TermType> types_;
  std::vector<std::size_t> values_of_;  ///< For each term, its index in `values_`.
  std::map<std::size_t, std::size_t> stream_of_;
  std::vector<Value> values_;
  Code code_;
};

}  // namespace

std::optional<Code> compile(const Expression& expression, std::span<const TensorType> tensors) {
  std::optional<std::vector<TermType>> types = infer_types(expression, tensors);
  return types ? Compiler(expression, *std::move(types)).run() : std::nullopt;
}

}  // namespace cleave
