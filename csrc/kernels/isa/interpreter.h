#pragma once

#include <c10/util/TypeCast.h>

#include "kernels/code.h"
#include "kernels/isa/functions.h"

namespace cleave::CPU_CAPABILITY {

/// One block of elements. Eight vectors leave registers for temporaries, and amortise each instruction's dispatch.
/// Every method is inlined, and none takes the address of a vector, so that the compiler keeps them in registers.
template <class T>
class Accumulator {
 public:
  using Vector = at::vec::Vectorized<T>;
  static constexpr int kVectors = 8;
  static constexpr int kWidth = Vector::size();
  static constexpr int kSize = kVectors * kWidth;

  template <class Work>
  C10_ALWAYS_INLINE void for_each(const Work& work) {
    for_each_pair([&](Vector& x, Vector& y, int at) {
      work(x, at);
      work(y, at + kWidth);
    });
  }

  template <class Function, class... Pointers>
  C10_ALWAYS_INLINE void map(const Function& function, Pointers... operands) {
    for_each([&](Vector& x, [[maybe_unused]] int at) {
      x = function(x, Vector::loadu(reinterpret_cast<const T*>(operands) + at)...);
    });
  }

  /// Like `map`, for a function that calls a library: the block goes through memory once, around a loop of calls.
  template <class Function, class... Pointers>
  C10_ALWAYS_INLINE void map_slowly(const Function& function, Pointers... operands) {
    through_memory([&](T* block) {
      for (int at = 0; at < kSize; at += kWidth) {
        function(Vector::loadu(block + at), Vector::loadu(reinterpret_cast<const T*>(operands) + at)...)
            .store(block + at);
      }
    });
  }

  /// Like `map`, for a function that is inline for floats but calls a library for doubles.
  template <class Function>
  C10_ALWAYS_INLINE void map_floats_quickly(const Function& function) {
    if constexpr (std::is_same_v<T, float>) {
      map(function);
    } else {
      map_slowly(function);
    }
  }

  template <class Stored>
  C10_ALWAYS_INLINE void load(const char* data) {
    const auto* from = reinterpret_cast<const Stored*>(data);
    if constexpr (std::is_same_v<Stored, T>) {
      for_each([&](Vector& x, int at) { x = Vector::loadu(from + at); });
    } else if constexpr (kIsNarrow<Stored>) {
      for_each([&](Vector& x, int at) { at::vec::load_to_float(from + at, x); });
    } else {
      through_memory([&](T* block) { convert(from, block); });
    }
  }

  template <class Stored>
  C10_ALWAYS_INLINE void store(char* data) {
    auto* to = reinterpret_cast<Stored*>(data);
    if constexpr (std::is_same_v<Stored, T>) {
      for_each([&](const Vector& x, int at) { x.store(to + at); });
    } else if constexpr (kIsNarrow<Stored>) {
      for_each_pair(
          [&](const Vector& x, const Vector& y, int at) { at::vec::convert_from_float<Stored>(x, y).store(to + at); });
    } else {
      through_memory([&](T* block) { convert(block, to); });
    }
  }

  template <class Narrow>
  C10_ALWAYS_INLINE void round() {
    if constexpr (kIsNarrow<Narrow> && std::is_same_v<Narrow, c10::BFloat16>) {
      map([](Vector x) { return round_to_bfloat16(x); });
    } else if constexpr (kIsNarrow<Narrow>) {
      for_each_pair([](Vector& x, Vector& y, int /*at*/) {
        std::tie(x, y) = at::vec::convert_to_float<Narrow>(at::vec::convert_from_float<Narrow>(x, y));
      });
    } else if constexpr (!std::is_same_v<Narrow, T>) {
      through_memory(
          [](T* block) { std::transform(block, block + kSize, block, [](T x) { return c10::convert<Narrow>(x); }); });
    }
  }

 private:
  template <class Stored>
  static constexpr bool kIsNarrow = std::is_same_v<T, float> && sizeof(Stored) == 2;

  template <class Work>
  C10_ALWAYS_INLINE void for_each_pair(const Work& work) {
    work(v0_, v1_, 0);
    work(v2_, v3_, 2 * kWidth);
    work(v4_, v5_, 4 * kWidth);
    work(v6_, v7_, 6 * kWidth);
  }

  /// Converts one block. It is a plain loop over `__restrict` pointers so that the compiler vectorises it.
  template <class From, class To>
  static void convert(const From* __restrict from, To* __restrict to) {
    for (int i = 0; i < kSize; ++i) {
      to[i] = std::is_same_v<From, std::uint8_t> ? static_cast<To>(from[i] != 0) : c10::convert<To>(from[i]);
    }
  }

  template <class Work>
  C10_NOINLINE static void call(Work work, T* block) {
    work(block);
  }

  template <class Work>
  C10_ALWAYS_INLINE void through_memory(const Work& work) {
    alignas(64) std::array<T, kSize> block;
    store<T>(reinterpret_cast<char*>(block.data()));
    call(work, block.data());
    load<T>(reinterpret_cast<const char*>(block.data()));
  }

  Vector v0_, v1_, v2_, v3_, v4_, v5_, v6_, v7_;  // GCC would keep an array on the stack.
};

/// Runs the instructions over `count` elements, block by block. `count` must be a multiple of the block size.
template <class T>
[[gnu::flatten]] C10_NOINLINE void interpret(std::span<const Instruction> instructions, const SlotAddress* slots,
                                             std::int64_t count) {
  namespace vec = at::vec;
  using V = vec::Vectorized<T>;
  Accumulator<T> held;
  held.for_each([](V& x, int /*at*/) { x = V(0); });
  for (std::int64_t start = 0; start < count; start += Accumulator<T>::kSize) {
    for (const Instruction& instruction : instructions) {
      const auto address = [&](std::size_t slot) { return slots[slot].data + (start * slots[slot].step); };
      char* const first = address(instruction.first);
      const auto second = [&] { return address(instruction.second); };
      // clang-format off
      switch (instruction.opcode) {
        case Opcode::kLoad: held.template load<T>(first); break;
        case Opcode::kLoadFloat: held.template load<float>(first); break;
        case Opcode::kLoadBFloat16: held.template load<c10::BFloat16>(first); break;
        case Opcode::kLoadHalf: held.template load<c10::Half>(first); break;
        case Opcode::kLoadBool: held.template load<std::uint8_t>(first); break;
        case Opcode::kStore: held.template store<T>(first); break;
        case Opcode::kStoreFloat: held.template store<float>(first); break;
        case Opcode::kStoreBFloat16: held.template store<c10::BFloat16>(first); break;
        case Opcode::kStoreHalf: held.template store<c10::Half>(first); break;
        case Opcode::kStoreBool: held.template store<bool>(first); break;
        case Opcode::kRoundFloat: held.template round<float>(); break;
        case Opcode::kRoundBFloat16: held.template round<c10::BFloat16>(); break;
        case Opcode::kRoundHalf: held.template round<c10::Half>(); break;
        case Opcode::kAdd: held.map([](V x, V y) { return x + y; }, first); break;
        case Opcode::kSub: held.map([](V x, V y) { return x - y; }, first); break;
        case Opcode::kSubFrom: held.map([](V x, V y) { return y - x; }, first); break;
        case Opcode::kMul: held.map([](V x, V y) { return x * y; }, first); break;
        case Opcode::kDiv: held.map([](V x, V y) { return x / y; }, first); break;
        case Opcode::kDivInto: held.map([](V x, V y) { return y / x; }, first); break;
        case Opcode::kAddScaled: held.map([](V x, V y, V z) { return vec::fmadd(y, z, x); }, first, second()); break;
        case Opcode::kPow: held.map_slowly([](V x, V y) { return x.pow(y); }, first); break;
        case Opcode::kMinimum: held.map([](V x, V y) { return vec::minimum(x, y); }, first); break;
        case Opcode::kMaximum: held.map([](V x, V y) { return vec::maximum(x, y); }, first); break;
        case Opcode::kAtLeast: held.map([](V x, V y) { return vec::clamp_min(x, y); }, first); break;
        case Opcode::kAtMost: held.map([](V x, V y) { return vec::clamp_max(x, y); }, first); break;
        case Opcode::kClamp:
          held.map([](V x, V y, V z) { return vec::minimum(vec::maximum(x, y), z); }, first, second());
          break;
        case Opcode::kEq: held.map([](V x, V y) { return (x == y) & V(1); }, first); break;
        case Opcode::kNe: held.map([](V x, V y) { return (x != y) & V(1); }, first); break;
        case Opcode::kLt: held.map([](V x, V y) { return (x < y) & V(1); }, first); break;
        case Opcode::kLe: held.map([](V x, V y) { return (x <= y) & V(1); }, first); break;
        case Opcode::kGt: held.map([](V x, V y) { return (x > y) & V(1); }, first); break;
        case Opcode::kGe: held.map([](V x, V y) { return (x >= y) & V(1); }, first); break;
        case Opcode::kWhere:
          held.map([](V x, V yes, V no) { return V::blendv(yes, no, x == V(0)); }, first, second());
          break;
        case Opcode::kNonZero: held.map([](V x) { return (x != V(0)) & V(1); }); break;
        case Opcode::kNeg: held.map([](V x) { return x.neg(); }); break;
        case Opcode::kAbs: held.map([](V x) { return x.abs(); }); break;
        case Opcode::kSquare: held.map([](V x) { return x * x; }); break;
        case Opcode::kReciprocal: held.map([](V x) { return V(1) / x; }); break;
        case Opcode::kSqrt: held.map([](V x) { return x.sqrt(); }); break;
        case Opcode::kRsqrt: held.map([](V x) { return V(1) / x.sqrt(); }); break;
        case Opcode::kExp: held.map_floats_quickly([](V x) { return exp(x); }); break;
        case Opcode::kLog: held.map_floats_quickly([](V x) { return log(x); }); break;
        case Opcode::kTanh: held.map_floats_quickly([](V x) { return tanh(x); }); break;
        case Opcode::kErf: held.map_floats_quickly([](V x) { return erf(x); }); break;
        case Opcode::kSigmoid: held.map_floats_quickly([](V x) { return V(1) / one_plus_exp(x.neg()); }); break;
        case Opcode::kRelu: held.map([](V x) { return vec::clamp_min(x, V(0)); }); break;
        case Opcode::kGelu: held.map_floats_quickly([](V x) { return gelu<T>(x); }); break;
        case Opcode::kGeluTanh: held.map_floats_quickly([](V x) { return gelu_tanh<T>(x); }); break;
        case Opcode::kSilu: held.map_floats_quickly([](V x) { return x / one_plus_exp(x.neg()); }); break;
        case Opcode::kElu: held.map_floats_quickly([](V x) { return elu(x); }); break;
        case Opcode::kSoftplus: held.map_floats_quickly([](V x) { return softplus(x); }); break;
        case Opcode::kMish: held.map_floats_quickly([](V x) { return mish<T>(x); }); break;
        case Opcode::kHardSwish: held.map([](V x) { return x * hard_sigmoid<T>(x); }); break;
        case Opcode::kHardSigmoid: held.map([](V x) { return hard_sigmoid<T>(x); }); break;
        case Opcode::kLoadAdd: held.map([](V /*x*/, V y, V z) { return y + z; }, first, second()); break;
        case Opcode::kLoadSub: held.map([](V /*x*/, V y, V z) { return y - z; }, first, second()); break;
        case Opcode::kLoadMul: held.map([](V /*x*/, V y, V z) { return y * z; }, first, second()); break;
        case Opcode::kAddMul: held.map([](V x, V y, V z) { return (x + y) * z; }, first, second()); break;
        case Opcode::kMulAdd: held.map([](V x, V y, V z) { return (x * y) + z; }, first, second()); break;
        case Opcode::kMulMul: held.map([](V x, V y, V z) { return x * y * z; }, first, second()); break;
        case Opcode::kAddAdd: held.map([](V x, V y, V z) { return x + y + z; }, first, second()); break;
        case Opcode::kBetween:
          held.map([](V x, V y, V z) { return vec::clamp_max(vec::clamp_min(x, y), z); }, first, second());
          break;
        default: __builtin_unreachable();
      }
      // clang-format on
    }
  }
}

}  // namespace cleave::CPU_CAPABILITY
