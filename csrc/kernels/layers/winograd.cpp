// Winograd's algorithm for 3 x 3 convolutions of stride 1.
//
// A convolution is a product of polynomials. It can be had by evaluating both at a few points, multiplying the values,
// and interpolating. For a tile of 4 x 4 results that takes 36 multiplications, where the windows take 144. For each of
// those 36 positions, the sum over the channels is a matrix product with a row for each tile.

#include <ATen/ops/mm.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <atomic>

#include "kernels/layers/images.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {
namespace {

/// Evaluates three weights at each point, and divides by what the interpolation would. The last point is infinity.
at::Tensor weight_transform(std::int64_t side) {
  const std::vector<double> points = side == 2 ? std::vector<double>{0, 1, -1}
                                               : std::vector<double>{0, kNearPoint, -kNearPoint, kFarPoint, -kFarPoint};
  std::vector<double> matrix;
  for (const double point : points) {
    double divisor = 1;
    for (const double other : points) {
      divisor *= other == point ? 1 : point - other;
    }
    matrix.insert(matrix.end(), {1 / divisor, point / divisor, point * point / divisor});
  }
  matrix.insert(matrix.end(), {0, 0, 1});
  return at::tensor(matrix, c10::kDouble).view({side + 2, 3});
}

}  // namespace

std::int64_t winograd_side(c10::IntArrayRef weight_sizes, const Window& window, std::int64_t groups) {
  constexpr std::array<std::int64_t, 2> kOnes{1, 1};
  constexpr std::int64_t kFewestChannels = 16;  // With fewer, the transforms take longer than what they save.
  // Tiles of side 4 make the weights four times as large. Wide layers have small images, and would wait for memory.
  constexpr std::int64_t kMostWeightsForFour = 256 * 256;
  if (groups != 1 || window.size != std::array<std::int64_t, 2>{3, 3} || window.stride != kOnes ||
      window.dilation != kOnes || std::min(weight_sizes[0], weight_sizes[1]) < kFewestChannels) {
    return 0;
  }
  return weight_sizes[0] * weight_sizes[1] <= kMostWeightsForFour ? 4 : 2;
}

at::Tensor pack_for_winograd(const at::Tensor& weight, std::int64_t side, const LayerRoutines& routines) {
  const std::int64_t columns = weight.size(0);
  const std::int64_t depth = weight.size(1);
  const std::int64_t positions = (side + 2) * (side + 2);
  const at::Tensor along_one_axis = weight_transform(side);
  const at::Tensor transform = along_one_axis.kron(along_one_axis);
  const at::Tensor packed = allocate_packed(positions * packed_size(depth, columns));
  for (std::int64_t first = 0; first < columns; first += routines.panel_width) {
    const at::Tensor panel = weight.slice(0, first, first + routines.panel_width).to(c10::kDouble);
    const at::Tensor values =
        at::mm(transform, panel.reshape({-1, 9}).t()).to(c10::kFloat).view({positions, -1, depth});
    for (std::int64_t position = 0; position < positions; ++position) {
      routines.pack(matrix_in(values, /*transposed=*/true, position * values.stride(0)),
                    packed.mutable_data_ptr<float>() + (position * packed_size(depth, columns)) + (first * depth));
    }
  }
  return packed;
}

bool convolve_by_winograd(const Pixels& input, const Window& window, std::int64_t side, const float* packed,
                          c10::IntArrayRef result_sizes, const Epilogue& epilogue, const LayerRoutines& routines) {
  const std::int64_t depth = input.channels;
  const std::int64_t columns = result_sizes[1];
  const std::int64_t positions = (side + 2) * (side + 2);
  const std::int64_t matrix_size = packed_size(depth, columns);
  // A band is one line of tiles. A block has whole bands, so that its pixels are consecutive rows of the result.
  const std::int64_t across = (window.result[1] + side - 1) / side;
  const std::int64_t down = (window.result[0] + side - 1) / side;
  const std::int64_t bands = result_sizes[0] * down;
  const auto first_pixel_of = [&](std::int64_t band) {
    return ((band / down * window.result[0]) + (band % down * side)) * window.result[1];
  };

  // More tiles at once read the weights less often, and fewer stay in the cache.
  constexpr std::int64_t kMostTiles = 36;
  const std::int64_t threads =
      threads_for(static_cast<double>(bands * across * positions) * static_cast<double>(matrix_size));
  const bool by_columns =
      bands * across < threads * kMostTiles && columns >= threads * std::max<std::int64_t>(routines.panel_width, 32);
  const std::int64_t parts = round_up((bands * across + kMostTiles - 1) / kMostTiles, by_columns ? 1 : threads);
  const std::int64_t height = (bands + parts - 1) / parts;
  const std::int64_t width = by_columns ? round_up((columns + threads - 1) / threads, routines.panel_width) : columns;
  const std::int64_t strips = (columns + width - 1) / width;

  std::atomic<bool> is_finite = true;
  Stretches stretches;
  add_stretch(stretches, 0, depth);
  const auto convolve_tiles = [&](std::int64_t first, std::int64_t count, const Block& block, const Store& store) {
    const auto room_for = [&](Buffer use, std::int64_t channels) {
      const std::int64_t position_stride = round_up(channels, kColumnPadding);
      const std::int64_t tile_stride = (positions * position_stride) + kColumnPadding;  // Off the same cache sets.
      return WinogradTiles{side, first, count, thread_buffer(use, count * tile_stride), tile_stride, position_stride};
    };
    const WinogradTiles spread = room_for(Buffer::kSpread, depth);
    const WinogradTiles products = room_for(Buffer::kProducts, block.columns);
    c10::SmallVector<std::int64_t, 128> rows;
    for (std::int64_t tile = 0; tile < count; ++tile) {
      rows.push_back(tile * spread.tile_stride);
    }
    if (!routines.transform_inputs(input, window, spread)) {
      is_finite = false;
    }
    const auto panels_at = [&](std::int64_t position) {
      return packed + (position % positions * matrix_size) + (block.column * depth);
    };
    for (std::int64_t position = 0; position < positions; ++position) {
      routines.multiply({spread.data + (position * spread.position_stride),
                         {rows.data(), rows.size()},
                         {stretches.data(), stretches.size()},
                         panels_at(position),
                         depth,
                         block.columns,
                         {products.data + (position * products.position_stride), products.tile_stride},
                         panels_at(position + 1)});
    }
    routines.transform_outputs(products, window, block.columns, block.row, store);
  };

  share_work((bands + height - 1) / height * strips, threads, [&](std::int64_t item) {
    const std::int64_t band = item / strips * height;
    const std::int64_t end = std::min(bands, band + height);
    const std::int64_t column = item % strips * width;
    const Block block{first_pixel_of(band), first_pixel_of(end) - first_pixel_of(band), column,
                      std::min(width, columns - column)};
    const std::int64_t tiles = (end - band) * across;
    const std::int64_t rounds = std::max<std::int64_t>(tiles / kMostTiles, 1);
    epilogue.run(block, [&](const Store& store) {
      for (std::int64_t round = 0; round < rounds; ++round) {
        const std::int64_t first = tiles * round / rounds;
        convolve_tiles((band * across) + first, (tiles * (round + 1) / rounds) - first, block, store);
      }
    });
  });
  return is_finite;
}

}  // namespace cleave::layers
