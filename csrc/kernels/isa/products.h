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

/// One panel's part of a product, over as many of the terms as stay in the cache.
struct PanelPass {
  const Product& product;
  std::span<const Stretch> stretches{};
  const float* panel{};
  std::int64_t width{};
  std::int64_t column{};
  bool is_first{};  ///< Otherwise, the result holds the sums of the earlier terms.
  bool is_last{};
  /// What is read next. The tiles share the work of prefetching it, so that memory is read at an even pace.
  const char* upcoming{};
  std::int64_t prefetch_step{};  ///< In bytes, for each four terms of a tile.
};

/// The sums of one tile. Every method is inlined, so that they stay in registers.
template <int kRows, int kVectors>
class TileSums {
 public:
  using Lefts = std::array<const float*, kRows>;

  C10_ALWAYS_INLINE TileSums() {
    unrolled<kRows * kVectors>([&](auto i) { sums_[i] = Floats(0); });
  }

  /// Adds the terms of a stretch. `panel` and `upcoming` move on.
  C10_ALWAYS_INLINE void add(const Lefts& lefts, Stretch stretch, const float*& panel, std::int64_t width,
                             const char*& upcoming, std::int64_t prefetch_step) {
    constexpr int kUnroll = 4;
    std::int64_t at = stretch.offset;
    const std::int64_t end = at + stretch.length;
    for (; at + kUnroll <= end; at += kUnroll) {
      unrolled<kVectors>([&](auto line) { __builtin_prefetch(upcoming + (line * 64), 0, 2); });
      upcoming += prefetch_step;
      unrolled<kUnroll>([&](auto i) { add_term(lefts, at + i, panel + (i * width)); });
      panel += kUnroll * width;
    }
    for (; at < end; ++at, panel += width) {
      add_term(lefts, at, panel);
    }
  }

  /// Calls `work(sum, vector, address)` for each vector of sums, with its place in a matrix.
  template <class Float, class Work>
  C10_ALWAYS_INLINE void along(Float* first, std::int64_t stride, const Work& work) {
    unrolled<kRows>([&](auto r) {
      unrolled<kVectors>([&](auto v) { work(sums_[(r * kVectors) + v], v, first + (v * kLanes)); });
      first += stride;
      keep_in_register(first);
    });
  }

  template <class Work>
  C10_ALWAYS_INLINE void for_each(const Work& work) {
    unrolled<kRows * kVectors>([&](auto i) { work(sums_[i], i % kVectors); });
  }

 private:
  C10_ALWAYS_INLINE void add_term(const Lefts& lefts, std::int64_t at, const float* panel) {
    std::array<Floats, kVectors> rights;
    unrolled<kVectors>([&](auto v) { rights[v] = Floats::loadu(panel + (v * kLanes)); });
    unrolled<kRows>([&](auto r) {
      const Floats left(lefts[r][at]);
      unrolled<kVectors>([&](auto v) { accumulate(sums_[(r * kVectors) + v], left, rights[v]); });
    });
  }

  std::array<Floats, kRows * kVectors> sums_;
};

/// With few terms, a tile's start and end take as long as its sums. So all that the tiles share is worked out first.
template <int kRows, int kVectors, class LastLanes>
C10_ALWAYS_INLINE void multiply_tiles_with(PanelPass& pass, std::int64_t first_row, std::int64_t tiles,
                                           LastLanes last) {
  const Store store = pass.product.store;
  const auto load = [&](int v, const float* from) {
    return v + 1 == kVectors ? last.load(from) : AllLanes::load(from);
  };
  std::array<Floats, kVectors> scales;
  std::array<Floats, kVectors> shifts;
  unrolled<kVectors>([&](auto v) {
    scales[v] = store.scale == nullptr ? Floats(1) : load(v, store.scale + pass.column + (v * kLanes));
    shifts[v] = store.shift == nullptr ? Floats(0) : load(v, store.shift + pass.column + (v * kLanes));
  });
  const bool is_first = pass.is_first;
  const bool scales_or_shifts = pass.is_last && (store.scale != nullptr || store.shift != nullptr);
  const bool raises = pass.is_last && store.low != Store().low;
  const bool lowers = pass.is_last && store.high != Store().high;
  const float* residual = pass.is_last && store.residual != nullptr
                              ? store.residual + (first_row * store.residual_stride) + pass.column
                              : nullptr;
  float* result = store.data + (first_row * store.stride) + pass.column;
  const float* const left = pass.product.left;
  const float* const first_panel_row = pass.panel;
  const std::span<const Stretch> stretches = pass.stretches;
  const std::int64_t width = kPanelWidth == kColumnPadding ? kPanelWidth : pass.width;
  const std::int64_t prefetch_step = pass.prefetch_step;
  const char* upcoming = pass.upcoming;

  const std::int64_t* const end = pass.product.rows.data() + first_row + (tiles * kRows);
  for (const std::int64_t* rows = pass.product.rows.data() + first_row; rows != end; rows += kRows) {
    TileSums<kRows, kVectors> sums;
    const auto prefetch = [](const Floats& /*sum*/, int v, const float* place) {
      if (v * kLanes % 16 == 0) {
        __builtin_prefetch(place);
      }
    };
    // The next tile's places are too far apart for the processor to foresee.
    sums.along(result + (kRows * store.stride), store.stride, prefetch);
    if (residual != nullptr) {
      sums.along(residual + (kRows * store.residual_stride), store.residual_stride, prefetch);
    }
    std::array<const float*, kRows> lefts;
    unrolled<kRows>([&](auto r) { lefts[r] = left + rows[r]; });
    const float* panel = first_panel_row;
    for (const Stretch& stretch : stretches) {
      sums.add(lefts, stretch, panel, width, upcoming, prefetch_step);
    }

    const auto add = [&](Floats& sum, int v, const float* place) { sum = sum + load(v, place); };
    if (!is_first) {
      sums.along(result, store.stride, add);
    }
    if (scales_or_shifts) {
      sums.for_each([&](Floats& sum, int v) { sum = at::vec::fmadd(sum, scales[v], shifts[v]); });
    }
    if (residual != nullptr) {
      sums.along(residual, store.residual_stride, add);
      residual += kRows * store.residual_stride;
    }
    if (raises) {
      sums.for_each([&](Floats& sum, int /*v*/) { sum = at::vec::clamp_min(sum, Floats(store.low)); });
    }
    if (lowers) {
      sums.for_each([&](Floats& sum, int /*v*/) { sum = at::vec::clamp_max(sum, Floats(store.high)); });
    }
    sums.along(result, store.stride, [&](const Floats& sum, int v, float* place) {
      if (v + 1 == kVectors) {
        last.store(sum, place);
      } else {
        sum.store(place);
      }
    });
    result += kRows * store.stride;
  }
  pass.upcoming = upcoming;
}

template <int kRows, int kVectors>
[[gnu::flatten]] C10_NOINLINE void multiply_tiles(PanelPass& pass, std::int64_t first_row, std::int64_t tiles) {
  const std::int64_t last_lanes =
      std::min<std::int64_t>(pass.product.columns - pass.column - ((kVectors - 1) * kLanes), kLanes);
  if (last_lanes == kLanes && kLanes < 16) {  // AVX-512's masks cost nothing.
    multiply_tiles_with<kRows, kVectors>(pass, first_row, tiles, AllLanes());
  } else {
    multiply_tiles_with<kRows, kVectors>(pass, first_row, tiles, FirstLanes(last_lanes));
  }
}

/// Shares the rows evenly among the fewest tiles: a tile of one or two rows would leave the processor waiting.
inline void multiply_panel(PanelPass& pass) {
  static constexpr auto kByShape = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{&multiply_tiles<(kShape / kTileVectors) + 1, (kShape % kTileVectors) + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  const auto rows = static_cast<int>(pass.product.rows.size());
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  const int height = rows / tiles;
  const int taller = rows % tiles;
  const std::int64_t vectors = (std::min(kPanelWidth, pass.product.columns - pass.column) + kLanes - 1) / kLanes;
  if (taller > 0) {
    kByShape[(height * kTileVectors) + vectors - 1](pass, 0, taller);
  }
  kByShape[((height - 1) * kTileVectors) + vectors - 1](pass, taller * (height + 1), tiles - taller);
}

inline void multiply(const Product& product) {
  // Each four terms of a tile prefetch a share of the next panel, or else of the upcoming memory.
  const std::int64_t tiles = (std::ssize(product.rows) + kTileRows - 1) / kTileRows;
  const std::int64_t panels = (product.columns + kPanelWidth - 1) / kPanelWidth;
  const std::int64_t bytes = product.upcoming_memory.empty()
                                 ? 4 * kPanelWidth * std::int64_t{sizeof(float)}
                                 : 4 * std::ssize(product.upcoming_memory) / (panels * product.panel_depth);
  PanelPass pass{product};
  pass.upcoming = product.upcoming_memory.data();
  pass.prefetch_step = std::min<std::int64_t>((bytes / tiles) + 1, kTileVectors * 64);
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
    pass.stretches = rest.first(count);
    pass.is_first = done == 0;
    pass.is_last = is_last;
    for (std::int64_t column = 0; column < product.columns; column += kPanelWidth) {
      const float* upcoming = product.upcoming == nullptr ? product.panels : product.upcoming;
      if (column + kPanelWidth < product.columns) {
        upcoming = panel_at(column + kPanelWidth, done);
      } else if (!is_last) {
        upcoming = panel_at(0, done + terms);
      }
      pass.upcoming = product.upcoming_memory.empty() ? reinterpret_cast<const char*>(upcoming) : pass.upcoming;
      pass.panel = panel_at(column, done);
      pass.width = width_of_panel(product.columns - column);
      pass.column = column;
      multiply_panel(pass);
    }
    done += terms;
    rest = rest.subspan(count);
  }
}

}  // namespace cleave::CPU_CAPABILITY
