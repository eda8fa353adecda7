#include "kernels/native/loop.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/native/assembler.h"

namespace cleave::native {
namespace {

constexpr std::size_t kWidth = 8;

/// The vectors that operators need beside their operands, in the order of kLiterals.
enum class Literal : std::uint8_t { kZero, kOne, kThree, kSix, kSixth, kSign, kNoSign, kLowBit, kBelowHalf, kHighWord };

using Vector = std::array<std::uint32_t, kWidth>;

template <class T>
constexpr Vector filled_with(T value) {
  Vector vector{};
  vector.fill(std::bit_cast<std::uint32_t>(value));
  return vector;
}

alignas(sizeof(Vector)) constexpr std::array kLiterals{
    filled_with(0.0F),  filled_with(1.0F),        filled_with(3.0F), filled_with(6.0F),    filled_with(1.0F / 6),
    filled_with(-0.0F), filled_with(0x7fffffffU), filled_with(1U),   filled_with(0x7fffU), filled_with(0xffff0000U)};

/// The generated function, and the registers in which its arguments arrive.
using Function = void (*)(const SlotAddress* slots, std::int64_t count, const Vector* literals);
constexpr Gpr kSlots = Gpr::kRdi;
constexpr Gpr kCount = Gpr::kRsi;
constexpr Gpr kLiteralsAt = Gpr::kRdx;

/// The registers for the addresses of slots. The caller expects to find all but the first five unchanged.
constexpr std::array kPointers{Gpr::kRcx, Gpr::kR8,  Gpr::kR9,  Gpr::kR10, Gpr::kR11,
                               Gpr::kRbx, Gpr::kRbp, Gpr::kR13, Gpr::kR14, Gpr::kR15};
constexpr std::size_t kFreePointers = 5;

/// Three vector registers are for the operator at hand. The others hold constants and temporaries.
constexpr Place kResult{0};
constexpr Place kScratch{1};
constexpr Place kSpare{2};
constexpr std::size_t kFirstSlotRegister = 3;
constexpr std::size_t kSlotRegisters = 13;

constexpr Place literal(Literal which) {
  return memory_at(kLiteralsAt, static_cast<std::size_t>(which) * sizeof(Vector));
}

/// Writes a loop whose body has all the instructions for one vector of a block, and then all for the next.
class Translator {
 public:
  explicit Translator(const Code& code) : code_(code) {
    for (std::size_t slot = 0; slot < code.slots; ++slot) {
      if (slot < code.streams.size() || slot >= code.streams.size() + kSlotRegisters) {
        in_memory_.push_back(slot);
      }
    }
  }

  /// Empty if the code cannot be translated.
  std::vector<std::uint8_t> run() && {
    if (code_.wide || in_memory_.size() > kPointers.size()) {
      return {};
    }
    const std::span<const Gpr> pointers = std::span(kPointers).first(in_memory_.size());
    const std::span<const Gpr> saved = pointers.subspan(std::min(kFreePointers, pointers.size()));
    out_.enter(saved);
    for (const Code::Constant& constant : code_.constants) {
      if (const Place own = place_of(constant.slot); !own.offset) {
        out_.load(Gpr::kRax, field_of(constant.slot, offsetof(SlotAddress, data)));
        move(own, memory_at(Gpr::kRax, 0));
      }
    }
    for (std::size_t at = 0; at < pointers.size(); ++at) {
      out_.load(pointers[at], field_of(in_memory_[at], offsetof(SlotAddress, data)));
    }

    const std::size_t top = out_.bytes().size();
    for (; element_ < Loop::kBlock; element_ += kWidth) {
      if (!std::ranges::all_of(code_.instructions, [&](const Instruction& each) { return translate(each); })) {
        return {};
      }
    }
    for (std::size_t stream = 0; stream < code_.streams.size(); ++stream) {
      out_.add_product(pointers[stream], field_of(stream, offsetof(SlotAddress, step)), Loop::kBlock);
    }
    out_.count_down(kCount, Loop::kBlock, top);
    out_.leave(saved);
    return out_.bytes();
  }

 private:
  static Place field_of(std::size_t slot, std::size_t offset) {
    return memory_at(kSlots, (slot * sizeof(SlotAddress)) + offset);
  }

  [[nodiscard]] Place place_of(std::size_t slot) const {
    const std::size_t at = std::ranges::find(in_memory_, slot) - in_memory_.begin();
    if (at == in_memory_.size()) {
      return {static_cast<std::uint8_t>(kFirstSlotRegister + slot - code_.streams.size())};
    }
    const c10::ScalarType dtype = slot < code_.streams.size() ? code_.streams[slot].dtype : c10::kFloat;
    return memory_at(kPointers.at(at), element_ * c10::elementSize(dtype));
  }

  void move(Place to, Place from) {
    if (to.offset) {
      out_.vector(kMoveOut, from, {}, to);
    } else if (to != from) {
      out_.vector(kMove, to, {}, from);
    }
  }

  Place in_register(Place operand, Place otherwise) {
    if (operand.offset) {
      move(otherwise, operand);
    }
    return operand.offset ? otherwise : operand;
  }

  /// Makes `left op right` the accumulator.
  void compute(Vex instruction, Place left, Place right, std::optional<std::uint8_t> immediate = {}) {
    out_.vector(instruction, kResult, in_register(left, kScratch), right, immediate);
    held_ = kResult;
  }

  void apply(Vex instruction, Place operand) { compute(instruction, held_, operand); }
  void load(Place operand) { held_ = in_register(operand, kResult); }

  void compare_into(Place mask, Predicate predicate, Place operand) {
    out_.vector(kCompare, mask, held_, operand, static_cast<std::uint8_t>(predicate));
  }

  void compare(Predicate predicate, Place operand) {
    compare_into(kScratch, predicate, operand);
    compute(kAnd, kScratch, literal(Literal::kOne));
  }

  /// As in `clamp_min`, a NaN in the accumulator stays: kMin and kMax give their right side if either is one.
  void limit(Vex instruction, Place bound) { compute(instruction, bound, held_); }

  /// As in `maximum`, a NaN on either side gives NaN.
  void take_extreme(Vex instruction, Place operand) {
    compare_into(kSpare, Predicate::kUnordered, operand);
    apply(instruction, operand);
    apply(kOr, kSpare);
  }

  void choose(Place yes, Place no) {
    compare_into(kSpare, Predicate::kEq, literal(Literal::kZero));
    compute(kBlend, yes, no, kSpare.number << 4U);
  }

  void add_scaled(Place operand, Place factor) {
    move(kResult, held_);
    compute(kFmadd231, operand, factor);
  }

  void hard_sigmoid() {
    apply(kAdd, literal(Literal::kThree));
    limit(kMax, literal(Literal::kZero));
    limit(kMin, literal(Literal::kSix));
    apply(kMul, literal(Literal::kSixth));
  }

  void shift_by_a_word(Place to, Place from, bool is_left) {
    const std::uint8_t direction = is_left ? 6 : 2;  // It stands where other instructions name their result.
    out_.vector(kShiftInts, {direction}, to, from, 16);
  }

  /// To the nearest, with ties to even. The sum could make another number of a NaN, so that gets all bits set.
  void round_to_bfloat16_into(Place to) {
    shift_by_a_word(kScratch, held_, /*is_left=*/false);
    out_.vector(kAnd, kScratch, kScratch, literal(Literal::kLowBit));
    out_.vector(kAddInts, kScratch, kScratch, literal(Literal::kBelowHalf));
    out_.vector(kAddInts, kScratch, kScratch, held_);
    out_.vector(kAnd, kScratch, kScratch, literal(Literal::kHighWord));
    compare_into(kSpare, Predicate::kUnordered, held_);
    out_.vector(kOr, to, kScratch, kSpare);
  }

  void store_bfloat16(Place to) {
    round_to_bfloat16_into(kScratch);
    shift_by_a_word(kScratch, kScratch, /*is_left=*/false);
    out_.vector(kExtract128, kScratch, {}, kSpare, 1);
    out_.vector(kPackWords128, kScratch, kScratch, kSpare);
    out_.vector(kMoveOut128, kScratch, {}, to);
  }

  void store_halves(Place to) { out_.vector(kToHalves, held_, {}, to, 0); }

  void load_bools(Place from) {
    compute(kWidenBytes, {}, from);
    apply(kEqualInts, literal(Literal::kZero));
    apply(kAndNot, literal(Literal::kOne));
  }

  /// Returns false for an instruction that is left to the interpreter.
  bool translate(const Instruction& instruction) {
    const Place first = place_of(instruction.first);
    const Place second = place_of(instruction.second);
    // clang-format off
    switch (instruction.opcode) {
      case Opcode::kLoad: load(first); break;
      case Opcode::kLoadBFloat16: compute(kWidenWords, {}, first); shift_by_a_word(kResult, kResult, true); break;
      case Opcode::kLoadHalf: compute(kFromHalves, {}, first); break;
      case Opcode::kLoadBool: load_bools(first); break;
      case Opcode::kStore: move(first, held_); break;
      case Opcode::kStoreBFloat16: store_bfloat16(first); break;
      case Opcode::kStoreHalf: store_halves(first); break;
      case Opcode::kRoundBFloat16: round_to_bfloat16_into(kResult); held_ = kResult; break;
      case Opcode::kRoundHalf: store_halves(kScratch); compute(kFromHalves, {}, kScratch); break;
      case Opcode::kAdd: apply(kAdd, first); break;
      case Opcode::kSub: apply(kSub, first); break;
      case Opcode::kSubFrom: compute(kSub, first, held_); break;
      case Opcode::kMul: apply(kMul, first); break;
      case Opcode::kDiv: apply(kDiv, first); break;
      case Opcode::kDivInto: compute(kDiv, first, held_); break;
      case Opcode::kAddScaled: add_scaled(first, second); break;
      case Opcode::kMinimum: take_extreme(kMin, first); break;
      case Opcode::kMaximum: take_extreme(kMax, first); break;
      case Opcode::kAtLeast: limit(kMax, first); break;
      case Opcode::kAtMost: limit(kMin, first); break;
      case Opcode::kClamp: take_extreme(kMax, first); take_extreme(kMin, second); break;
      case Opcode::kEq: compare(Predicate::kEq, first); break;
      case Opcode::kNe: compare(Predicate::kNe, first); break;
      case Opcode::kLt: compare(Predicate::kLt, first); break;
      case Opcode::kLe: compare(Predicate::kLe, first); break;
      case Opcode::kGt: compare(Predicate::kGt, first); break;
      case Opcode::kGe: compare(Predicate::kGe, first); break;
      case Opcode::kWhere: choose(first, second); break;
      case Opcode::kNonZero: compare(Predicate::kNe, literal(Literal::kZero)); break;
      case Opcode::kNeg: apply(kXor, literal(Literal::kSign)); break;
      case Opcode::kAbs: apply(kAnd, literal(Literal::kNoSign)); break;
      case Opcode::kSquare: apply(kMul, held_); break;
      case Opcode::kReciprocal: compute(kDiv, literal(Literal::kOne), held_); break;
      case Opcode::kSqrt: compute(kSqrt, {}, held_); break;
      case Opcode::kRsqrt: compute(kSqrt, {}, held_); compute(kDiv, literal(Literal::kOne), held_); break;
      case Opcode::kRelu: limit(kMax, literal(Literal::kZero)); break;
      case Opcode::kHardSwish: move(kSpare, held_); hard_sigmoid(); apply(kMul, kSpare); break;
      case Opcode::kHardSigmoid: hard_sigmoid(); break;
      case Opcode::kLoadAdd: compute(kAdd, first, second); break;
      case Opcode::kLoadSub: compute(kSub, first, second); break;
      case Opcode::kLoadMul: compute(kMul, first, second); break;
      case Opcode::kAddMul: apply(kAdd, first); apply(kMul, second); break;
      case Opcode::kMulAdd: apply(kMul, first); apply(kAdd, second); break;
      case Opcode::kMulMul: apply(kMul, first); apply(kMul, second); break;
      case Opcode::kAddAdd: apply(kAdd, first); apply(kAdd, second); break;
      case Opcode::kBetween: limit(kMax, first); limit(kMin, second); break;
      default: return false;
    }
    // clang-format on
    return true;
  }

  const Code& code_;
  std::vector<std::size_t> in_memory_;  ///< The streams, and the slots that got no register. Each has one of kPointers.
  Assembler out_;
  std::size_t element_ = 0;  ///< Where in the block the current vector starts.
  Place held_ = kResult;     ///< The register that is the accumulator. After a load, that may be a slot's own.
};

}  // namespace

std::shared_ptr<const Loop> Loop::of(const Code& code) {
#ifdef __x86_64__
  constexpr bool kIsX86 = true;
#else
  constexpr bool kIsX86 = false;
#endif
  const std::vector<std::uint8_t> bytes = kIsX86 ? Translator(code).run() : std::vector<std::uint8_t>();
  void* const pages = bytes.empty()
                          ? MAP_FAILED
                          : mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    return nullptr;
  }
  auto loop = std::make_shared<const Loop>(pages, bytes.size());
  std::memcpy(pages, bytes.data(), bytes.size());
  return mprotect(pages, bytes.size(), PROT_READ | PROT_EXEC) == 0 ? loop : nullptr;
}

Loop::~Loop() {
  munmap(pages_, size_);
}

// Clang's check of calls reads a signature before the function, where nothing is mapped.
#ifdef __clang__
[[clang::no_sanitize("function")]]
#endif
void Loop::run(const SlotAddress* slots, std::int64_t count) const {
  reinterpret_cast<Function>(pages_)(slots, count, kLiterals.data());
}

}  // namespace cleave::native
