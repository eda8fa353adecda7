#pragma once

#include "kernels/isa/products.h"

namespace cleave::CPU_CAPABILITY {

/// Four floats from each of two places, as the halves of a vector.
C10_ALWAYS_INLINE __m256 load_halves(const float* low, const float* high) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
}

C10_ALWAYS_INLINE __m256 load_halves(const c10::BFloat16* low, const c10::BFloat16* high) {
  const __m256i both = _mm256_set_m128i(_mm_loadu_si64(high), _mm_loadu_si64(low));
  return _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), both));
}

/// Packs 4 terms of 8 columns. The loads bring the columns into the right halves, so no shuffle crosses between halves.
template <class Stored>
C10_ALWAYS_INLINE void pack_four_terms(const Stored* from, std::int64_t column_stride, float* to, std::int64_t width) {
  const auto column = [&](int each) {
    return load_halves(from + (each * column_stride), from + ((each + 4) * column_stride));
  };
  const __m256 a = column(0);
  const __m256 b = column(1);
  const __m256 c = column(2);
  const __m256 d = column(3);
  const auto store_two_terms = [&](__m256 ab, __m256 cd, float* first) {
    _mm256_storeu_ps(first, _mm256_shuffle_ps(ab, cd, _MM_SHUFFLE(1, 0, 1, 0)));
    _mm256_storeu_ps(first + width, _mm256_shuffle_ps(ab, cd, _MM_SHUFFLE(3, 2, 3, 2)));
  };
  store_two_terms(_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d), to);
  store_two_terms(_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d), to + (2 * width));
}

/// Packs 16 terms of 16 columns whose terms are adjacent.
template <class Stored>
C10_ALWAYS_INLINE void pack_square(const Stored* from, std::int64_t column_stride, float* to, std::int64_t width) {
  constexpr int kSide = kColumnPadding;
  for (int column = 0; column < kSide; column += 8, from += 8 * column_stride) {
    unrolled<8>([&](auto c) { __builtin_prefetch(from + (c * column_stride) + (8 * kSide), 0, 2); });
    unrolled<kSide / 4>(
        [&](auto i) { pack_four_terms(from + (4 * i), column_stride, to + (4 * i * width) + column, width); });
  }
}

template <class Stored>
[[gnu::flatten]] void pack_from(const Matrix& matrix, float* panels) {
  constexpr std::int64_t kSide = kColumnPadding;
  const auto pack_part = [&](std::int64_t term, std::int64_t column) {
    const std::int64_t first = column / kPanelWidth * kPanelWidth;
    const std::int64_t width = width_of_panel(matrix.columns - first);
    const Stored* from =
        static_cast<const Stored*>(matrix.data) + (term * matrix.depth_stride) + (column * matrix.column_stride);
    float* to = panels + (first * matrix.depth) + (term * width) + (column - first);
    const std::int64_t terms = std::min(kSide, matrix.depth - term);
    const std::int64_t columns = std::min(kSide, matrix.columns - column);
    if (columns == kSide && terms == kSide && matrix.depth_stride == 1) {
      pack_square(from, matrix.column_stride, to, width);
      return;
    }
    for (std::int64_t i = 0; i < terms; ++i, from += matrix.depth_stride, to += width) {
      if (columns == kSide && matrix.column_stride == 1) {
        unrolled<kSide / kLanes>([&](auto v) { load_as_floats(from + (v * kLanes)).store(to + (v * kLanes)); });
        continue;
      }
      unrolled<kSide / kLanes>([&](auto v) { Floats(0).store(to + (v * kLanes)); });
      for (std::int64_t j = 0; j < columns; ++j) {
        to[j] = static_cast<float>(from[j * matrix.column_stride]);
      }
    }
  };
  // The inner loop follows the source's memory.
  const bool by_terms = matrix.depth_stride < matrix.column_stride;
  for (std::int64_t outer = 0; outer < (by_terms ? matrix.columns : matrix.depth); outer += kSide) {
    for (std::int64_t inner = 0; inner < (by_terms ? matrix.depth : matrix.columns); inner += kSide) {
      pack_part(by_terms ? inner : outer, by_terms ? outer : inner);
    }
  }
}

inline void pack(const Matrix& matrix, float* panels) {
  if (matrix.dtype == c10::kFloat) {
    pack_from<float>(matrix, panels);
  } else {
    pack_from<c10::BFloat16>(matrix, panels);
  }
}

template <class Stored>
[[gnu::flatten]] void copy_rows_from(const Matrix matrix, float* rows) {
  constexpr std::int64_t kSide = kColumnPadding;
  const auto* const from = static_cast<const Stored*>(matrix.data);
  const auto copy_one = [&](std::int64_t row, std::int64_t column) {
    rows[(row * matrix.columns) + column] =
        static_cast<float>(from[(row * matrix.depth_stride) + (column * matrix.column_stride)]);
  };
  std::int64_t column = 0;
  if (matrix.column_stride == 1) {
    for (std::int64_t row = 0; row < matrix.depth; ++row) {
      for (column = 0; column + kLanes <= matrix.columns; column += kLanes) {
        load_as_floats(from + (row * matrix.depth_stride) + column).store(rows + (row * matrix.columns) + column);
      }
    }
  } else if (matrix.depth_stride == 1 && matrix.depth >= kSide) {
    for (; column + kSide <= matrix.columns; column += kSide) {
      for (std::int64_t next = 0; next < matrix.depth; next += kSide) {
        const std::int64_t row = std::min(next, matrix.depth - kSide);  // The last square overlaps the one before.
        pack_square(from + row + (column * matrix.column_stride), matrix.column_stride,
                    rows + (row * matrix.columns) + column, matrix.columns);
      }
    }
  }
  for (; column < matrix.columns; ++column) {
    for (std::int64_t row = 0; row < matrix.depth; ++row) {
      copy_one(row, column);
    }
  }
}

inline void copy_rows(const Matrix& matrix, float* rows) {
  (matrix.dtype == c10::kFloat ? copy_rows_from<float> : copy_rows_from<c10::BFloat16>)(matrix, rows);
}

[[gnu::flatten]] inline void transpose(const DenseRows& rows, float* columns, std::int64_t column_stride) {
  constexpr std::int64_t kSide = kColumnPadding;
  for (std::int64_t column = 0; column < rows.columns; column += kSide) {
    for (std::int64_t row = 0; row < rows.rows; row += kSide) {
      const float* const from = rows.data + (row * rows.stride) + column;
      float* const to = columns + (column * column_stride) + row;
      const auto height = static_cast<int>(std::min(kSide, rows.rows - row));
      const auto width = static_cast<int>(std::min(kSide, rows.columns - column));
      if (height < kSide || width < kSide) {
        at::vec::transpose_mxn<float>(from, rows.stride, to, column_stride, height, width);
        continue;
      }
      // Each line of the result is written whole, as the lines of a square may all be in one set of the cache.
      alignas(64) std::array<float, kSide * kSide> square;
      at::vec::transpose_mxn<float, kSide, kSide>(from, rows.stride, square.data(), kSide);
      for (std::int64_t line = 0; line < kSide; ++line) {
        std::copy_n(&square[line * kSide], kSide, to + (line * column_stride));
      }
    }
  }
}

}  // namespace cleave::CPU_CAPABILITY
