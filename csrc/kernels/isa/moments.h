#pragma once

#include <ATen/OpMathType.h>

#include "kernels/isa/functions.h"
#include "kernels/machine.h"

namespace cleave::CPU_CAPABILITY {

/// The sum of `function` over the elements, which takes vectors and single numbers alike.
template <class Stored, class Function>
double sum_over(const Stored* data, std::int64_t count, const Function& function) {
  using T = at::opmath_type<Stored>;
  using Vector = at::vec::Vectorized<T>;
  constexpr std::int64_t kWidth = Vector::size();
  const auto load = [&](std::int64_t at) {
    Vector x;
    if constexpr (std::is_same_v<Stored, T>) {
      x = Vector::loadu(data + at);
    } else {
      at::vec::load_to_float(data + at, x);
    }
    return function(x);
  };
  std::array<Vector, 4> sums{Vector(0), Vector(0), Vector(0), Vector(0)};
  std::int64_t at = 0;
  for (; at + (4 * kWidth) <= count; at += 4 * kWidth) {
    sums = {sums[0] + load(at), sums[1] + load(at + kWidth), sums[2] + load(at + (2 * kWidth)),
            sums[3] + load(at + (3 * kWidth))};
  }
  for (; at + kWidth <= count; at += kWidth) {
    sums[0] = sums[0] + load(at);
  }
  T sum =
      at::vec::vec_reduce_all<T>([](Vector x, Vector y) { return x + y; }, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; at < count; ++at) {
    sum += function(static_cast<T>(data[at]));
  }
  return sum;
}

/// Two passes lose no digits to a large mean. They go over pieces that stay in the first-level cache, whose moments
/// are then merged.
template <class Stored>
Moments measure_row(const Stored* data, std::int64_t count) {
  using T = at::opmath_type<Stored>;
  constexpr std::int64_t kPiece = 4096;
  double mean = 0;
  double squares = 0;
  for (std::int64_t done = 0; done < count; done += kPiece) {
    const std::int64_t size = std::min(kPiece, count - done);
    // Measured from the first element, a row of equal numbers has exactly their mean.
    const auto origin = static_cast<T>(data[done]);
    const double own_mean =
        origin + (sum_over(data + done, size, [&](auto x) { return x - decltype(x)(origin); }) / size);
    squares += sum_over(data + done, size, [centre = static_cast<T>(own_mean)](auto x) {
      return (x - decltype(x)(centre)) * (x - decltype(x)(centre));
    });
    const double share = done == 0 ? 1 : static_cast<double>(size) / static_cast<double>(done + size);
    squares += done == 0 ? 0 : (own_mean - mean) * (own_mean - mean) * share * static_cast<double>(done);
    mean += (own_mean - mean) * share;
  }
  return {mean, squares / static_cast<double>(count)};
}

inline void measure_rows(c10::ScalarType dtype, const void* data, std::int64_t columns, std::int64_t rows,
                         Moments* results) {
  const auto measure = [&]<class Stored>(Stored /*example*/) {
    for (std::int64_t row = 0; row < rows; ++row) {
      results[row] = measure_row(static_cast<const Stored*>(data) + (row * columns), columns);
    }
  };
  // clang-format off
  switch (dtype) {
    case c10::kFloat: return measure(float{});
    case c10::kDouble: return measure(double{});
    case c10::kBFloat16: return measure(c10::BFloat16{});
    default: return measure(c10::Half{});
  }
  // clang-format on
}

}  // namespace cleave::CPU_CAPABILITY
