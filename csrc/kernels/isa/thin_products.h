#pragma once

#include "kernels/isa/rows.h"

/// Products of a few rows with a matrix as it lies in its tensor. They take as long as reading it does.
namespace cleave::CPU_CAPABILITY {

/// The dot products of kRows rows with kColumns columns, which go to `sums` in rows of kLanes.
template <int kRows, int kColumns, class Stored>
C10_ALWAYS_INLINE void dot_products(const float* left, const std::int64_t* rows, const Stored* right,
                                    const Matrix& matrix, float* sums) {
  const std::int64_t stride = matrix.column_stride;
  std::array<Floats, kRows * kColumns> parts;
  unrolled<kRows * kColumns>([&](auto i) { parts[i] = Floats(0); });
  std::int64_t at = 0;
  for (; at + kLanes <= matrix.depth; at += kLanes) {
    unrolled<kColumns>([&](auto c) {
      __builtin_prefetch(right + ((c + kColumns) * stride) + at, 0, 2);
      const Floats weights = load_as_floats(right + (c * stride) + at);
      unrolled<kRows>([&](auto r) {
        parts[(r * kColumns) + c] =
            at::vec::fmadd(Floats::loadu(left + rows[r] + at), weights, parts[(r * kColumns) + c]);
      });
    });
  }
  unrolled<kRows * kColumns>([&](auto i) {
    float sum = sum_of_lanes(parts[i]);
    for (std::int64_t rest = at; rest < matrix.depth; ++rest) {
      sum += left[rows[i / kColumns] + rest] * static_cast<float>(right[((i % kColumns) * stride) + rest]);
    }
    sums[(i / kColumns * kLanes) + (i % kColumns)] = sum;
  });
}

/// For a matrix whose terms are adjacent: takes dot products.
template <class Stored>
[[gnu::flatten]] void multiply_by_columns(const float* left, std::span<const std::int64_t> rows, const Matrix& right,
                                          const Store& store) {
  constexpr int kColumns = 4;
  by_vectors(right.columns, [&](std::int64_t first, auto lanes) {
    const std::int64_t count = std::min<std::int64_t>(kLanes, right.columns - first);
    const ColumnStore finish(store, first, lanes);
    const auto multiply_rows = [&](auto height, std::size_t row) {
      std::array<float, height * kLanes> sums{};
      const auto* const columns = static_cast<const Stored*>(right.data) + (first * right.column_stride);
      std::int64_t c = 0;
      for (; c + kColumns <= count; c += kColumns) {
        dot_products<height, kColumns>(left, &rows[row], columns + (c * right.column_stride), right, &sums[c]);
      }
      for (; c < count; ++c) {
        dot_products<height, 1>(left, &rows[row], columns + (c * right.column_stride), right, &sums[c]);
      }
      unrolled<height>([&](auto r) { finish(row + r, Floats::loadu(&sums[r * kLanes])); });
    };
    for (std::size_t row = 0; row + 2 <= rows.size(); row += 2) {
      multiply_rows(std::integral_constant<int, 2>(), row);
    }
    if (rows.size() % 2 == 1) {
      multiply_rows(std::integral_constant<int, 1>(), rows.size() - 1);
    }
  });
}

/// For a matrix whose columns are adjacent: adds up its rows, each times its term, a few at a time.
template <class Stored>
[[gnu::flatten]] void multiply_by_rows(const float* left, std::span<const std::int64_t> rows, const Matrix& right,
                                       const Store& store) {
  const std::int64_t columns = right.columns;
  const std::int64_t stride = right.depth_stride;
  const auto add_terms = [&](auto count, std::int64_t first) {
    const Stored* const from = static_cast<const Stored*>(right.data) + (first * stride);
    for (std::size_t row = 0; row < rows.size(); ++row) {
      float* const sums = store.data + (row * store.stride);
      std::array<float, count> terms;
      unrolled<count>([&](auto i) { terms[i] = left[rows[row] + first + i]; });
      std::int64_t at = 0;
      for (; at + kLanes <= columns; at += kLanes) {
        Floats sum = first == 0 ? Floats(0) : Floats::loadu(sums + at);
        unrolled<count>([&](auto i) {
          __builtin_prefetch(from + ((i + count) * stride) + at, 0, 2);
          sum = at::vec::fmadd(Floats(terms[i]), load_as_floats(from + (i * stride) + at), sum);
        });
        sum.store(sums + at);
      }
      for (; at < columns; ++at) {
        float sum = first == 0 ? 0 : sums[at];
        unrolled<count>([&](auto i) { sum += terms[i] * static_cast<float>(from[(i * stride) + at]); });
        sums[at] = sum;
      }
    }
  };
  constexpr int kAtOnce = 8;
  std::int64_t done = 0;
  for (; done + kAtOnce <= right.depth; done += kAtOnce) {
    add_terms(std::integral_constant<int, kAtOnce>(), done);
  }
  for (; done < right.depth; ++done) {
    add_terms(std::integral_constant<int, 1>(), done);
  }
  store_rows({store.data, store.stride, std::ssize(rows), columns}, store);
}

inline void multiply_unpacked(const float* left, std::span<const std::int64_t> rows, const Matrix& right,
                              const Store& store) {
  const bool is_float = right.dtype == c10::kFloat;
  if (right.depth_stride == 1) {
    (is_float ? multiply_by_columns<float> : multiply_by_columns<c10::BFloat16>)(left, rows, right, store);
  } else {
    (is_float ? multiply_by_rows<float> : multiply_by_rows<c10::BFloat16>)(left, rows, right, store);
  }
}

}  // namespace cleave::CPU_CAPABILITY
