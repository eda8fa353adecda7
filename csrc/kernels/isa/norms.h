#pragma once

#include <ATen/OpMathType.h>

#include "kernels/isa/functions.h"
#include "kernels/machine.h"

namespace cleave::CPU_CAPABILITY {

template <class Stored>
C10_ALWAYS_INLINE auto load_widened(const Stored* data) {
  at::vec::Vectorized<at::opmath_type<Stored>> x;
  if constexpr (sizeof(Stored) == 2) {
    at::vec::load_to_float(data, x);
  } else {
    x = decltype(x)::loadu(data);
  }
  return x;
}

/// The sum of `function` over the elements. `function` must accept both vectors and single numbers.
template <class Stored, class Function>
C10_ALWAYS_INLINE double sum_over(const Stored* data, std::int64_t count, const Function& function) {
  using T = at::opmath_type<Stored>;
  using Vector = at::vec::Vectorized<T>;
  constexpr std::int64_t kWidth = Vector::size();
  const auto load = [&](std::int64_t at) { return function(load_widened(data + at)); };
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

/// Finds each row's mean and then its variance, in two passes so that a large mean costs no precision. Each pass goes
/// over all the rows, so that the processor can overlap one row's sum with the next.
template <class Stored>
[[gnu::flatten]] void measure_short_rows(const Stored* data, std::int64_t columns, std::span<Moments> rows) {
  using T = at::opmath_type<Stored>;
  const double share = 1 / static_cast<double>(columns);
  for (const Stored* row = data; Moments& moments : rows) {
    // Sum offsets from the median of three elements: a constant row gets its exact mean, and an outlier is not chosen.
    const auto first = static_cast<T>(row[0]);
    const auto last = static_cast<T>(row[columns - 1]);
    const T origin = std::max(std::min(first, last), std::min(std::max(first, last), static_cast<T>(row[columns / 2])));
    moments.mean = origin + (share * sum_over(row, columns, [&](auto x) { return x - decltype(x)(origin); }));
    row += columns;
  }
  for (const Stored* row = data; Moments& moments : rows) {
    moments.variance = share * sum_over(row, columns, [centre = static_cast<T>(moments.mean)](auto x) {
                         return (x - decltype(x)(centre)) * (x - decltype(x)(centre));
                       });
    row += columns;
  }
}

/// A piece of this many elements stays in the first-level cache between the passes.
inline constexpr std::int64_t kPiece = 4096;

template <class Stored>
Moments measure_long_row(const Stored* data, std::int64_t count) {
  Moments whole;
  measure_short_rows(data, kPiece, {&whole, 1});
  for (std::int64_t done = kPiece; done < count; done += kPiece) {
    const std::int64_t size = std::min(kPiece, count - done);
    Moments piece;
    measure_short_rows(data + done, size, {&piece, 1});
    const double share = static_cast<double>(size) / static_cast<double>(done + size);
    const double apart = piece.mean - whole.mean;
    whole = {whole.mean + (apart * share),
             ((whole.variance + (apart * apart * share)) * (1 - share)) + (piece.variance * share)};
  }
  return whole;
}

template <class Work>
void by_dtype(c10::ScalarType dtype, const Work& work) {
  // clang-format off
  switch (dtype) {
    case c10::kFloat: return work(float{});
    case c10::kDouble: return work(double{});
    case c10::kBFloat16: return work(c10::BFloat16{});
    default: return work(c10::Half{});
  }
  // clang-format on
}

inline void measure_rows(c10::ScalarType dtype, const void* data, std::int64_t columns, std::int64_t rows,
                         Moments* results) {
  by_dtype(dtype, [&]<class Stored>(Stored /*example*/) {
    const auto* const first = static_cast<const Stored*>(data);
    if (columns <= kPiece) {
      measure_short_rows(first, columns, {results, results + rows});
      return;
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      results[row] = measure_long_row(first + (row * columns), columns);
    }
  });
}

template <class Stored>
[[gnu::flatten]] void normalise_row(const Normalising work, std::int64_t start, const Moments& moments) {
  using T = at::opmath_type<Stored>;
  using Vector = at::vec::Vectorized<T>;
  constexpr std::int64_t kWidth = Vector::size();
  const auto* const input = reinterpret_cast<const Stored*>(work.input) + start;
  auto* const result = reinterpret_cast<Stored*>(work.result) + start;
  const auto* const weight = reinterpret_cast<const Stored*>(work.weight);
  const auto* const bias = reinterpret_cast<const Stored*>(work.bias);
  const auto mean = static_cast<T>(moments.mean);
  const T scale = 1 / std::sqrt(static_cast<T>(moments.variance + work.epsilon));
  const auto compute = [&](std::int64_t at, const auto& load) {
    using Number = decltype(load(input));
    Number x = (load(input + at) - Number(mean)) * Number(scale);
    if (weight != nullptr) {
      x = x * load(weight + at);
    }
    return bias == nullptr ? x : x + load(bias + at);
  };
  const auto vector = [](const Stored* from) { return load_widened(from); };
  std::int64_t at = 0;
  for (; at + (2 * kWidth) <= work.columns; at += 2 * kWidth) {
    for (std::size_t line = 0; line < 2 * kWidth * sizeof(Stored); line += 64) {
      __builtin_prefetch(work.upcoming[0] + ((start + at) * sizeof(Stored)) + line, 0, 2);
      __builtin_prefetch(work.upcoming[1] + ((start + at) * sizeof(Stored)) + line, 0, 2);
    }
    if constexpr (sizeof(Stored) == 2) {
      at::vec::convert_from_float<Stored>(compute(at, vector), compute(at + kWidth, vector)).store(result + at);
    } else {
      compute(at, vector).store(result + at);
      compute(at + kWidth, vector).store(result + at + kWidth);
    }
  }
  for (; at < work.columns; ++at) {
    result[at] = static_cast<Stored>(compute(at, [](const Stored* from) { return static_cast<T>(*from); }));
  }
}

inline void normalise_rows(const Normalising& work) {
  by_dtype(work.dtype, [&]<class Stored>(Stored /*example*/) {
    for (std::int64_t row = 0; row < std::ssize(work.rows); ++row) {
      normalise_row<Stored>(work, row * work.columns, work.rows[row]);
    }
  });
}

}  // namespace cleave::CPU_CAPABILITY
