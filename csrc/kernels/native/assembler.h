#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

/// Encodes the few x86-64 instructions that native/loop.cpp uses. Their names and fields are those of Intel's manual.
namespace cleave::native {

/// General registers, by their numbers. rsp and r12 are left out, as an address in them has another encoding.
enum class Gpr : std::uint8_t {
  kRax,
  kRcx,
  kRdx,
  kRbx,
  kRbp = 5,
  kRsi,
  kRdi,
  kR8,
  kR9,
  kR10,
  kR11,
  kR13 = 13,
  kR14,
  kR15
};

/// A vector register or, with an offset, the memory at a general register.
struct Place {
  std::uint8_t number = 0;
  std::optional<std::int32_t> offset{};
  bool operator==(const Place&) const = default;
};

constexpr Place memory_at(Gpr base, std::size_t offset) {
  return {static_cast<std::uint8_t>(base), static_cast<std::int32_t>(offset)};
}

/// An instruction in the VEX encoding.
struct Vex {
  std::uint8_t map;  ///< 1 for 0F, 2 for 0F 38, and 3 for 0F 3A.
  bool has_prefix_66;
  std::uint8_t opcode;
  bool is_256_bits = true;
};

// clang-format off
inline constexpr Vex kMove{1, false, 0x10}, kMoveOut{1, false, 0x11}, kMoveOut128{1, false, 0x11, false};
inline constexpr Vex kAdd{1, false, 0x58}, kSub{1, false, 0x5c}, kMul{1, false, 0x59}, kDiv{1, false, 0x5e};
inline constexpr Vex kSqrt{1, false, 0x51}, kMin{1, false, 0x5d}, kMax{1, false, 0x5f}, kFmadd231{2, true, 0xb8};
inline constexpr Vex kAnd{1, false, 0x54}, kAndNot{1, false, 0x55}, kOr{1, false, 0x56}, kXor{1, false, 0x57};
inline constexpr Vex kCompare{1, false, 0xc2}, kBlend{3, true, 0x4a}, kExtract128{3, true, 0x39};
inline constexpr Vex kAddInts{1, true, 0xfe}, kEqualInts{1, true, 0x76}, kShiftInts{1, true, 0x72};
inline constexpr Vex kWidenBytes{2, true, 0x31}, kWidenWords{2, true, 0x33}, kPackWords128{2, true, 0x2b, false};
inline constexpr Vex kFromHalves{2, true, 0x13}, kToHalves{3, true, 0x1d};
// clang-format on

/// The immediates of kCompare. Only kNe and kUnordered hold for a NaN.
enum class Predicate : std::uint8_t {
  kEq = 0,
  kUnordered = 3,
  kNe = 4,
  kLt = 0x11,
  kLe = 0x12,
  kGe = 0x1d,
  kGt = 0x1e
};

class Assembler {
 public:
  /// Most instructions compute `reg = vvvv op rm`. One with two operands takes register 0 for `vvvv`, and one that
  /// writes to memory goes from `reg` to `rm`. Only `rm` may be memory.
  void vector(Vex instruction, Place reg, Place vvvv, Place rm, std::optional<std::uint8_t> immediate = {});

  void load(Gpr to, Place from);
  /// Adds a product to `to`, and overwrites rax.
  void add_product(Gpr to, Place from, std::uint8_t factor);
  /// Subtracts `step` from `counter`, and jumps back to `position` if some is left.
  void count_down(Gpr counter, std::uint8_t step, std::size_t position);

  /// The start and the end of a function that overwrites the registers in `saved`.
  void enter(std::span<const Gpr> saved);
  void leave(std::span<const Gpr> saved);

  [[nodiscard]] const std::vector<std::uint8_t>& bytes() const { return bytes_; }

 private:
  void add(std::initializer_list<unsigned> bytes);
  void add_32_bits(std::int32_t value);
  void add_operands(unsigned reg, Place rm);
  void add_64_bit_instruction(unsigned opcode, unsigned reg, Place rm);

  std::vector<std::uint8_t> bytes_;
};

}  // namespace cleave::native
