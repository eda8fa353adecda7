#pragma once

#include "kernels/isa/stores.h"

namespace cleave::CPU_CAPABILITY {

/// A tile is the part of a result whose sums stay in registers: 12 of AVX2's 16, or 24 of AVX-512's 32. Each term loads
/// one row of a panel, and broadcasts one number from each row of the left side, which so needs no packing.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
inline constexpr std::int64_t kPanelWidth = kTileVectors * kLanes;

inline std::int64_t width_of_panel(std::int64_t columns_left) {
  return std::min(kPanelWidth, (columns_left + kColumnPadding - 1) / kColumnPadding * kColumnPadding);
}

/// Without this, GCC overlaps consecutive terms until it runs out of registers.
C10_ALWAYS_INLINE void keep_in_register(Floats& x) {
#ifdef __AVX512F__
  __m512 raw = x;
#else
  __m256 raw = x;
#endif
  asm volatile("" : "+v"(raw));
  x = raw;
}

/// One panel's part of a product, over as many of the terms as stay in the cache.
struct PanelPass {
  const Product& product;
  std::span<const Stretch> stretches;
  const float* panel;
  std::int64_t width;
  std::int64_t column;
  bool is_first;  ///< Otherwise, the result holds the sums of the earlier terms.
  bool is_last;
  /// The next pass's panel. The tiles share the work of prefetching it, so that memory is read at an even pace.
  const char* upcoming;
  std::int64_t prefetch_step;
};

template <int kRows, int kVectors>
[[gnu::flatten]] C10_NOINLINE void multiply_tiles(PanelPass& pass, std::int64_t first_row, std::int64_t tiles) {
  constexpr int kUnroll = 4;
  const Product& product = pass.product;
  const Store& store = product.store;
  const std::int64_t width = kPanelWidth == kColumnPadding ? kPanelWidth : pass.width;
  const std::int64_t prefetch_step = pass.prefetch_step;
  const char* upcoming = pass.upcoming;
  for (std::int64_t row = first_row; row < first_row + (tiles * kRows); row += kRows) {
    std::array<Floats, kRows * kVectors> sums;
    std::array<const float*, kRows> lefts;
    unrolled<kRows * kVectors>([&](auto i) { sums[i] = Floats(0); });
    unrolled<kRows>([&](auto r) {
      lefts[r] = product.left + product.rows[row + r];
      unrolled<(kVectors * kLanes + 15) / 16>([&](auto line) {
        __builtin_prefetch(store.data + ((row + r) * store.stride) + pass.column + (line * 16));
        if (store.residual != nullptr) {
          __builtin_prefetch(store.residual + ((row + r) * store.residual_stride) + pass.column + (line * 16));
        }
      });
    });

    const float* panel = pass.panel;
    const auto add_term = [&](std::int64_t at) {
      std::array<Floats, kVectors> rights;
      unrolled<kVectors>([&](auto v) { rights[v] = Floats::loadu(panel + (v * kLanes)); });
      unrolled<kRows>([&](auto r) {
        const Floats left(lefts[r][at]);
        unrolled<kVectors>([&](auto v) { sums[(r * kVectors) + v] = at::vec::fmadd(left, rights[v], sums[(r * kVectors) + v]); });
      });
      panel += width;
      unrolled<kRows * kVectors>([&](auto i) { keep_in_register(sums[i]); });
    };
    for (const Stretch& stretch : pass.stretches) {
      std::int64_t at = stretch.offset;
      const std::int64_t end = at + stretch.length;
      for (; at + kUnroll <= end; at += kUnroll) {
        unrolled<kVectors>([&](auto line) { __builtin_prefetch(upcoming + (line * 64), 0, 2); });
        upcoming += prefetch_step;
        unrolled<kUnroll>([&](auto i) { add_term(at + i); });
      }
      for (; at < end; ++at) {
        add_term(at);
      }
    }

    const auto store_vector = [&](auto v, auto lanes) {
      const std::int64_t column = pass.column + (v * kLanes);
      float* const result = store.data + (row * store.stride) + column;
      const std::int64_t stride = store.stride;
      if (!pass.is_first) {
        unrolled<kRows>([&](auto r) { sums[(r * kVectors) + v] = sums[(r * kVectors) + v] + lanes.load(result + (r * stride)); });
      }
      if (pass.is_last) {
        const ColumnStore finish(store, column, lanes);
        unrolled<kRows>([&](auto r) { finish(row + r, sums[(r * kVectors) + v]); });
      } else {
        unrolled<kRows>([&](auto r) { lanes.store(sums[(r * kVectors) + v], result + (r * stride)); });
      }
    };
    unrolled<kVectors - 1>([&](auto v) { store_vector(v, AllLanes()); });
    constexpr std::integral_constant<int, kVectors - 1> kLast;
    if (const std::int64_t left = product.columns - pass.column - (kLast * kLanes); left >= kLanes) {
      store_vector(kLast, AllLanes());
    } else {
      store_vector(kLast, FirstLanes(left));
    }
  }
  pass.upcoming = upcoming;
}

/// Shares the rows evenly among the fewest tiles: a tile of one or two rows would leave the processor waiting.
inline void multiply_panel(PanelPass pass) {
  static constexpr auto kByShape = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{&multiply_tiles<(kShape / kTileVectors) + 1, (kShape % kTileVectors) + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  const auto rows = static_cast<int>(pass.product.rows.size());
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  const int height = rows / tiles;
  const int taller = rows % tiles;
  const std::int64_t vectors = (std::min(kPanelWidth, pass.product.columns - pass.column) + kLanes - 1) / kLanes;
  pass.prefetch_step = std::min<int>(4 * kPanelWidth * sizeof(float) / tiles + 1, kTileVectors * 64);
  if (taller > 0) {
    kByShape[(height * kTileVectors) + vectors - 1](pass, 0, taller);
  }
  kByShape[((height - 1) * kTileVectors) + vectors - 1](pass, taller * (height + 1), tiles - taller);
}

inline void multiply(const Product& product) {
  std::int64_t done = 0;
  for (std::span<const Stretch> rest = product.stretches; !rest.empty();) {
    std::int64_t terms = rest[0].length;
    std::size_t count = 1;
    for (; count < rest.size() && terms + rest[count].length <= kTermsInAPass; ++count) {
      terms += rest[count].length;
    }
    const bool is_last = count == rest.size();
    const auto panel_at = [&](std::int64_t column, std::int64_t term) {
      return product.panels + (column * product.panel_depth) + (term * width_of_panel(product.columns - column));
    };
    for (std::int64_t column = 0; column < product.columns; column += kPanelWidth) {
      const float* upcoming = product.upcoming == nullptr ? product.panels : product.upcoming;
      if (column + kPanelWidth < product.columns) {
        upcoming = panel_at(column + kPanelWidth, done);
      } else if (!is_last) {
        upcoming = panel_at(0, done + terms);
      }
      multiply_panel({product, rest.first(count), panel_at(column, done), width_of_panel(product.columns - column), column,
                      done == 0, is_last, reinterpret_cast<const char*>(upcoming), 0});
    }
    done += terms;
    rest = rest.subspan(count);
  }
}

}  // namespace cleave::CPU_CAPABILITY
