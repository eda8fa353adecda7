#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <numbers>

/// This folder is compiled once for each instruction set, each time into a namespace of that name.
///
/// These are inline versions of functions for which ATen calls a library, as a call would spill the accumulator from
/// its registers. The polynomials are minimax fits, and each function has a relative error below 4e-7.
namespace cleave::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;
using Integers = at::vec::Vectorized<std::int32_t>;

template <class... Higher>
C10_ALWAYS_INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return {lowest};
  } else {
    return at::vec::fmadd(polynomial(x, higher...), x, Floats(lowest));
  }
}

/// Adding this to a small number rounds it to an integer n, and leaves the exponent of 2^n in the low bits.
inline constexpr float kShifter = 0x1.8p23F + 127;

C10_ALWAYS_INLINE Floats power_of_two(Floats shifted) {
  return at::vec::cast<float>(at::vec::cast<std::int32_t>(shifted) << Integers(23));
}

/// e^x is 2^n (1 + rest).
struct Exponential {
  Floats shifted;  ///< n + kShifter
  Floats rest;
};

C10_ALWAYS_INLINE Exponential split_exp(Floats x) {
  constexpr float kHigh = 355.0F / 512;  // ln 2 in so few bits that n times it is exact.
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats shifted = at::vec::fmadd(x, Floats(std::numbers::log2e_v<float>), Floats(kShifter));
  const Floats n = shifted - Floats(kShifter);
  const Floats r = at::vec::fmadd(n, Floats(-kLow), at::vec::fmadd(n, Floats(-kHigh), x));
  const Floats series = polynomial(r, 0.499999982F, 0.166665435F, 0.0416672004F, 0.00836654141F, 0.0013882526F);
  return {shifted, at::vec::fmadd(r * r, series, r)};
}

/// e^x. 2^n is applied in two factors, so that the result may be subnormal, or close to the largest float.
C10_ALWAYS_INLINE Floats exp(Floats x) {
  const auto [shifted, rest] = split_exp(at::vec::clamp(x, Floats(-104), Floats(89)));
  const Floats half = at::vec::fmadd(shifted - Floats(kShifter), Floats(0.5F), Floats(kShifter));
  const Floats first = power_of_two(half);
  return at::vec::fmadd(rest, first, first) * power_of_two((shifted - half) + Floats(kShifter));
}

/// 1 + e^x.
C10_ALWAYS_INLINE Floats one_plus_exp(Floats x) {
  const auto [shifted, rest] = split_exp(at::vec::clamp(x, Floats(-87), Floats(89)));
  return at::vec::fmadd(rest + Floats(1), power_of_two(shifted), Floats(1));
}

/// e^x - 1, for x between -87 and 87.
C10_ALWAYS_INLINE Floats expm1(Floats x) {
  const auto [shifted, rest] = split_exp(x);
  const Floats scale = power_of_two(shifted);
  return at::vec::fmadd(rest, scale, scale - Floats(1));
}

C10_ALWAYS_INLINE Floats with_sign_of(Floats size, Floats x) {
  return size | (x & Floats(-0.0F));
}

C10_ALWAYS_INLINE Floats tanh(Floats x) {
  const Floats size = at::vec::clamp_max(x.abs(), Floats(10));
  const Floats grown = expm1(size + size);
  return with_sign_of(grown / (grown + Floats(2)), x);
}

/// erf x is 1 - e^(-x p(x)) for a smooth p, which needs no second formula near 0.
C10_ALWAYS_INLINE Floats erf(Floats x) {
  const Floats size = at::vec::clamp_max(x.abs(), Floats(4));
  const Floats rate = polynomial(size, -1.12837939F, -0.636603984F, -0.102946162F, 0.0198135349F, -0.00103732022F,
                                 -0.000561717585F, 0.000108505352F);
  return with_sign_of(expm1(size * rate).abs(), x);
}

/// x is 2^n m with m near 1, and log m is 2 atanh((m - 1) / (m + 1)), whose series is short there.
C10_ALWAYS_INLINE Floats log(Floats x) {
  using Limits = std::numeric_limits<float>;
  constexpr auto kLeast = std::bit_cast<std::int32_t>(std::numbers::sqrt2_v<float> / 2);
  const Floats is_tiny = x < Floats(Limits::min());
  const Integers with_sign = at::vec::cast<std::int32_t>(Floats::blendv(x, x * Floats(0x1p23F), is_tiny));
  const Integers bits = (with_sign & Integers(0x7fffffff)) - Integers(kLeast);  // The sign would overflow.
  const Floats m = at::vec::cast<float>((bits & Integers(0x7fffff)) + Integers(kLeast));
  const Floats n = at::vec::convert_to_fp_of_same_size<float>(bits >> Integers(23)) - (is_tiny & Floats(23));
  const Floats s = (m - Floats(1)) / (m + Floats(1));
  const Floats near_one = at::vec::fmadd(s * s * s, polynomial(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9), s + s);
  const Floats finite = at::vec::fmadd(n, Floats(std::numbers::ln2_v<float>), near_one);
  const Floats special = Floats::blendv(x | (x < Floats(0)), Floats(-Limits::infinity()), x == Floats(0));
  return Floats::blendv(special, finite, (x > Floats(0)) & (x < Floats(Limits::infinity())));
}

/// e^x - 1 below zero, and x above.
C10_ALWAYS_INLINE Floats elu(Floats x) {
  return Floats::blendv(expm1(at::vec::clamp(x, Floats(-87), Floats(0))), x, x >= Floats(0));
}

/// log(1 + e^x) is max(x, 0) + log(1 + e) with e = e^-|x|, and log(1 + e) is 2 atanh(e / (2 + e)).
C10_ALWAYS_INLINE Floats softplus(Floats x) {
  const Floats e = exp(x.abs().neg());
  const Floats s = e / (e + Floats(2));
  return at::vec::fmadd(s, polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11, 2.0F / 13),
                        at::vec::clamp_min(x, Floats(0)));
}

using Doubles = at::vec::Vectorized<double>;

inline Doubles exp(Doubles x) {
  return x.exp();
}
inline Doubles one_plus_exp(Doubles x) {
  return x.exp() + Doubles(1);
}
inline Doubles log(Doubles x) {
  return x.log();
}
inline Doubles tanh(Doubles x) {
  return x.tanh();
}
inline Doubles elu(Doubles x) {
  return Doubles::blendv(x.expm1(), x, x >= Doubles(0));
}
inline Doubles softplus(Doubles x) {
  return Doubles::blendv(x.exp().log1p(), x, x > Doubles(20));  // ATen's default threshold.
}
inline Doubles erf(Doubles x) {
  return x.erf();
}

template <class T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> gelu(at::vec::Vectorized<T> x) {
  using Vector = at::vec::Vectorized<T>;
  return x * Vector(0.5) * (Vector(1) + erf(x * Vector(std::numbers::sqrt2 / 2)));
}

/// x tanh(log(1 + e)) with e = e^x, which is x n / (n + 2) with n = e (e + 2).
template <class T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> mish(at::vec::Vectorized<T> x) {
  using Vector = at::vec::Vectorized<T>;
  const Vector e = exp(at::vec::clamp_max(x, Vector(20)));
  const Vector n = e * (e + Vector(2));
  return x * (n / (n + Vector(2)));
}

/// (1 + tanh u) / 2 is the sigmoid of 2u.
template <class T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> gelu_tanh(at::vec::Vectorized<T> x) {
  using Vector = at::vec::Vectorized<T>;
  constexpr double kLinear = -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x / one_plus_exp(x * at::vec::fmadd(x * x, Vector(kLinear * 0.044715), Vector(kLinear)));
}

template <class T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> hard_sigmoid(at::vec::Vectorized<T> x) {
  using Vector = at::vec::Vectorized<T>;
  return at::vec::clamp(x + Vector(3), Vector(0), Vector(6)) * Vector(1.0 / 6);
}

/// Rounds to the nearest bfloat16, with ties to even.
C10_ALWAYS_INLINE Floats round_to_bfloat16(Floats x) {
  const Floats is_nan = x.isnan();
  const Integers bits = at::vec::cast<std::int32_t>(x | is_nan);  // A NaN becomes -1, so the sum cannot overflow.
  const Integers rounded = (bits + Integers(0x7fff) + ((bits >> Integers(16)) & Integers(1))) & Integers(-0x10000);
  return Floats::blendv(at::vec::cast<float>(rounded), x, is_nan);
}

}  // namespace cleave::CPU_CAPABILITY
