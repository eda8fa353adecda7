#pragma once

#include "kernels/isa/stores.h"

/// The transforms of Winograd's algorithm. Each is a product with a small matrix, down a tile's columns and then along
/// its lines. layers/winograd.cpp explains them.
namespace cleave::CPU_CAPABILITY {

using at::vec::fmadd;

C10_ALWAYS_INLINE std::array<Floats, 4> spread(const std::array<Floats, 4>& d) {
  return {d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]};
}

C10_ALWAYS_INLINE std::array<Floats, 2> collect(const std::array<Floats, 4>& m) {
  return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
}

C10_ALWAYS_INLINE std::array<Floats, 6> spread(const std::array<Floats, 6>& d) {
  constexpr float kA = kNearPoint;
  constexpr float kB = kFarPoint;
  const Floats product(kA * kA * kB * kB);
  const Floats minus_sum(-(kA * kA) - (kB * kB));
  const Floats near_even = fmadd(Floats(-kB * kB), d[2], d[4]);
  const Floats near_odd = fmadd(Floats(-kB * kB), d[1], d[3]);
  const Floats far_even = fmadd(Floats(-kA * kA), d[2], d[4]);
  const Floats far_odd = fmadd(Floats(-kA * kA), d[1], d[3]);
  return {fmadd(product, d[0], fmadd(minus_sum, d[2], d[4])),
          fmadd(Floats(kA), near_odd, near_even),
          fmadd(Floats(-kA), near_odd, near_even),
          fmadd(Floats(kB), far_odd, far_even),
          fmadd(Floats(-kB), far_odd, far_even),
          fmadd(product, d[1], fmadd(minus_sum, d[3], d[5]))};
}

C10_ALWAYS_INLINE std::array<Floats, 4> collect(const std::array<Floats, 6>& m) {
  constexpr float kA = kNearPoint;
  constexpr float kB = kFarPoint;
  const Floats near_even = m[1] + m[2];
  const Floats near_odd = m[1] - m[2];
  const Floats far_even = m[3] + m[4];
  const Floats far_odd = m[3] - m[4];
  return {m[0] + near_even + far_even, fmadd(Floats(kA), near_odd, Floats(kB) * far_odd),
          fmadd(Floats(kA * kA), near_even, Floats(kB * kB) * far_even),
          fmadd(Floats(kA * kA * kA), near_odd, fmadd(Floats(kB * kB * kB), far_odd, m[5]))};
}

/// A tile's image, and the position of its first pixel in the result.
struct TilePlace {
  std::int64_t image;
  std::int64_t y;
  std::int64_t x;
};

template <int kSide>
TilePlace place_of_tile(const Window& window, std::int64_t tile) {
  const std::int64_t down = (window.result[0] + kSide - 1) / kSide;
  const std::int64_t across = (window.result[1] + kSide - 1) / kSide;
  return {tile / across / down, tile / across % down * kSide, tile % across * kSide};
}

template <int kSide>
[[gnu::flatten]] bool transform_input_tiles(const Pixels& input, const Window& window, const WinogradTiles& tiles) {
  constexpr int kReach = kSide + 2;
  const std::vector<float> zeros(input.channels);
  Floats zero_or_nan(0);
  const std::int64_t position_stride = tiles.position_stride;
  for (std::int64_t tile = 0; tile < tiles.count; ++tile) {
    const TilePlace place = place_of_tile<kSide>(window, tiles.first + tile);
    std::array<const float*, kReach * kReach> pixels;
    for (int i = 0; i < kReach; ++i) {
      for (int j = 0; j < kReach; ++j) {
        const std::int64_t y = place.y + i - window.padding[0];
        const std::int64_t x = place.x + j - window.padding[1];
        pixels[(i * kReach) + j] =
            y < 0 || y >= input.height || x < 0 || x >= input.width
                ? zeros.data()
                : input.data + (place.image * input.image_stride) + (y * input.line_stride) + (x * input.pixel_stride);
      }
    }
    by_vectors(input.channels, [&](std::int64_t channel, auto lanes) {
      std::array<std::array<Floats, kReach>, kReach> half;
      for (int j = 0; j < kReach; ++j) {
        std::array<Floats, kReach> column;
        unrolled<kReach>([&](auto i) { column[i] = lanes.load(pixels[(i * kReach) + j] + channel); });
        column = spread(column);
        unrolled<kReach>([&](auto i) { half[i][j] = column[i]; });
      }
      float* to = tiles.data + (tile * tiles.tile_stride) + channel;
      for (int i = 0; i < kReach; ++i) {
        const std::array<Floats, kReach> line = spread(half[i]);
        unrolled<kReach>([&](auto j) {
          line[j].store(to);  // Positions are padded to whole vectors.
          to += position_stride;
        });
        if (i == 0 || i == kReach - 1) {  // Each pixel has a share in one of the four corners.
          zero_or_nan = fmadd(line.front() + line.back(), Floats(0), zero_or_nan);
        }
      }
    });
  }
  return sum_of_lanes(zero_or_nan) == 0;
}

template <int kSide>
[[gnu::flatten]] void transform_output_tiles(const WinogradTiles& tiles, const Window& window, std::int64_t columns,
                                             std::int64_t first_pixel, const Store& store) {
  constexpr int kReach = kSide + 2;
  const std::int64_t position_stride = tiles.position_stride;
  for (std::int64_t tile = 0; tile < tiles.count; ++tile) {
    const TilePlace place = place_of_tile<kSide>(window, tiles.first + tile);
    const std::int64_t height = std::min<std::int64_t>(kSide, window.result[0] - place.y);
    const std::int64_t width = window.result[1] - place.x;
    const std::int64_t corner =
        (((place.image * window.result[0]) + place.y) * window.result[1]) + place.x - first_pixel;
    by_vectors(columns, [&](std::int64_t channel, auto lanes) {
      const float* const from = tiles.data + (tile * tiles.tile_stride) + channel;
      std::array<std::array<Floats, kReach>, kSide> half;
      for (int j = 0; j < kReach; ++j) {
        std::array<Floats, kReach> column;
        unrolled<kReach>([&](auto i) { column[i] = lanes.load(from + (((i * kReach) + j) * position_stride)); });
        const std::array<Floats, kSide> collected = collect(column);
        unrolled<kSide>([&](auto i) { half[i][j] = collected[i]; });
      }
      const ColumnStore finish(store, channel, lanes);
      for (std::int64_t i = 0; i < height; ++i) {
        const std::array<Floats, kSide> line = collect(half[i]);
        unrolled<kSide>([&](auto j) {
          if (j < width) {
            finish(corner + (i * window.result[1]) + j, line[j]);
          }
        });
      }
    });
  }
}

inline bool transform_inputs(const Pixels& input, const Window& window, const WinogradTiles& tiles) {
  return (tiles.side == 2 ? transform_input_tiles<2> : transform_input_tiles<4>)(input, window, tiles);
}

inline void transform_outputs(const WinogradTiles& tiles, const Window& window, std::int64_t columns,
                              std::int64_t first_pixel, const Store& store) {
  (tiles.side == 2 ? transform_output_tiles<2> : transform_output_tiles<4>)(tiles, window, columns, first_pixel, store);
}

}  // namespace cleave::CPU_CAPABILITY
