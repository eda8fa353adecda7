#include "kernels/native/assembler.h"

#include <ranges>

namespace cleave::native {
namespace {

constexpr unsigned kRex = 0x40;

unsigned number_of(Gpr gpr) {
  return static_cast<unsigned>(gpr);
}

/// An instruction's own bytes have three bits for a register. The fourth goes into its prefix.
unsigned low(unsigned number) {
  return number & 7U;
}

unsigned high(unsigned number) {
  return number >> 3U;
}

}  // namespace

void Assembler::add(std::initializer_list<unsigned> bytes) {
  for (const unsigned each : bytes) {
    bytes_.push_back(static_cast<std::uint8_t>(each));
  }
}

void Assembler::add_32_bits(std::int32_t value) {
  const auto bits = static_cast<unsigned>(value);
  add({bits, bits >> 8U, bits >> 16U, bits >> 24U});
}

/// The ModRM byte, and the offset.
void Assembler::add_operands(unsigned reg, Place rm) {
  add({(rm.offset ? 0x80U : 0xc0U) | (low(reg) << 3U) | low(rm.number)});
  if (rm.offset) {
    add_32_bits(*rm.offset);
  }
}

void Assembler::add_64_bit_instruction(unsigned opcode, unsigned reg, Place rm) {
  add({kRex | 8U | (high(reg) << 2U) | high(rm.number), opcode});
  add_operands(reg, rm);
}

void Assembler::vector(Vex instruction, Place reg, Place vvvv, Place rm, std::optional<std::uint8_t> immediate) {
  // The prefix has its register bits inverted.
  const unsigned registers = ((high(reg.number) << 7U) | (high(rm.number) << 5U)) ^ 0xe0U;
  const unsigned form = (instruction.is_256_bits ? 4U : 0U) | (instruction.has_prefix_66 ? 1U : 0U);
  add({0xc4, registers | instruction.map, ((vvvv.number ^ 15U) << 3U) | form, instruction.opcode});
  add_operands(reg.number, rm);
  if (immediate) {
    add({*immediate});
  }
}

void Assembler::load(Gpr to, Place from) {
  add_64_bit_instruction(0x8b, number_of(to), from);  // mov
}

void Assembler::add_product(Gpr to, Place from, std::uint8_t factor) {
  add_64_bit_instruction(0x6b, number_of(Gpr::kRax), from);  // imul
  add({factor});
  add_64_bit_instruction(0x03, number_of(to), {static_cast<std::uint8_t>(Gpr::kRax)});  // add
}

void Assembler::count_down(Gpr counter, std::uint8_t step, std::size_t position) {
  add_64_bit_instruction(0x83, 5, {static_cast<std::uint8_t>(counter)});  // sub
  add({step, 0x0f, 0x8f});                                                // jg, relative to its own end
  add_32_bits(static_cast<std::int32_t>(position) - static_cast<std::int32_t>(bytes_.size() + 4));
}

void Assembler::enter(std::span<const Gpr> saved) {
  add({0xf3, 0x0f, 0x1e, 0xfa});  // endbr64
  for (const Gpr each : saved) {
    add({kRex | high(number_of(each)), 0x50U | low(number_of(each))});  // push
  }
}

void Assembler::leave(std::span<const Gpr> saved) {
  for (const Gpr each : std::views::reverse(saved)) {
    add({kRex | high(number_of(each)), 0x58U | low(number_of(each))});  // pop
  }
  add({0xc5, 0xf8, 0x77, 0xc3});  // vzeroupper, ret
}

}  // namespace cleave::native
