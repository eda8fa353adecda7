#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>
#include <limits>
#include <span>

/// The inner loops of the layers, which kernels/isa compiles once for each instruction set. They compute in float32 on
/// one block of a result. A result is a matrix: a row is a token or a pixel, and a column a feature or a channel.
/// Strides count elements.
namespace cleave::layers {

/// Where a block's sums go, and what happens to each on its way: clamp(sum * scale + shift + residual, low, high).
/// The pointers are to the block's first row and column, and all but `data` may be null.
struct Store {
  float* data = nullptr;
  std::int64_t stride = 0;
  const float* scale = nullptr;  ///< One for each column, as is `shift`.
  const float* shift = nullptr;
  const float* residual = nullptr;
  std::int64_t residual_stride = 0;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

/// The right side of a product, as it lies in its tensor.
struct Matrix {
  const void* data = nullptr;
  c10::ScalarType dtype = c10::kFloat;  ///< Or bfloat16.
  std::int64_t depth = 0;               ///< The number of terms in each sum.
  std::int64_t columns = 0;
  std::int64_t depth_stride = 0;
  std::int64_t column_stride = 0;
};

/// A packed matrix is a series of panels. A panel has `panel_width` columns, row after row, so that a product reads it
/// from start to end. The last panel is narrower, and padded with zeros to a multiple of this.
inline constexpr std::int64_t kColumnPadding = 16;

/// Consecutive terms of a row on the left side of a product. A convolution's row has one for each line of its window.
struct Stretch {
  std::int64_t offset;
  std::int64_t length;
};

/// A product goes over all its columns with this many terms, and then with the next, so that its rows stay in the
/// cache. No stretch should be longer.
inline constexpr std::int64_t kTermsInAPass = 768;

struct Product {
  const float* left;
  std::span<const std::int64_t> rows;  ///< Where each row starts in `left`.
  std::span<const Stretch> stretches;  ///< Their lengths add up to the number of terms.
  const float* panels;
  std::int64_t panel_depth;  ///< The rows that were packed. A product may use only the first ones.
  std::int64_t columns;
  Store store;
  const float* upcoming = nullptr;          ///< The panels of the next product, which this one prefetches.
  std::span<const char> upcoming_memory{};  ///< If given, the panels are in the cache anyway, and it prefetches this.
};

/// Float32 images whose channels are adjacent in memory.
struct Pixels {
  const float* data;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  std::int64_t image_stride;
  std::int64_t line_stride;
  std::int64_t pixel_stride;
};

/// How a window slides over images. Each pair is (vertical, horizontal).
struct Window {
  std::array<std::int64_t, 2> size;
  std::array<std::int64_t, 2> stride{1, 1};
  std::array<std::int64_t, 2> padding{0, 0};
  std::array<std::int64_t, 2> dilation{1, 1};
  std::array<std::int64_t, 2> result{};  ///< The result's height and width.
};

inline constexpr std::int64_t kWidestDepthwiseWindow = 64;

/// Whole lines of a result, numbered through all its images.
struct Lines {
  std::int64_t first;
  std::int64_t end;
};

enum class Pooling : std::uint8_t { kMaximum, kMean, kMeanWithPadding };

/// Squares of a result, for Winograd's algorithm, numbered through all its lines and images. See layers/winograd.cpp.
struct WinogradTiles {
  std::int64_t side;  ///< 2 or 4. A tile reads a square of side + 2 pixels, and has as many `positions`.
  std::int64_t first;
  std::int64_t count;
  float* data;  ///< Indexed by tile, position and channel.
  std::int64_t tile_stride;
  std::int64_t position_stride;
};

/// The points beside 0 at which tiles of side 4 are interpolated, each with its negative. These round less than 1
/// and 2.
inline constexpr float kNearPoint = 0.625F;
inline constexpr float kFarPoint = 1.5F;

/// Rows whose elements are adjacent in memory.
struct DenseRows {
  const float* data;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t columns;
};

struct Softmax {
  DenseRows input;
  float* result;  ///< With the input's stride. It may be the input.
  /// Row `r` sees only its first `visible + r` columns, and gets zeros in the others.
  std::int64_t visible = std::numeric_limits<std::int32_t>::max();
  bool zeros_if_all_masked = false;  ///< For a row of -inf, as attention has it. Otherwise such a row gives NaN.
};

/// A batch norm in evaluation mode, after a layer with `earlier_bias`. Only `mean` and `variance` cannot be null.
struct BatchNorm {
  const float* weight;
  const float* bias;
  const float* mean;
  const float* variance;
  const float* earlier_bias;
  float epsilon;
  std::int64_t channels;
};

struct LayerRoutines {
  std::int64_t panel_width;

  void (*pack)(const Matrix& matrix, float* panels);
  /// Copies a matrix to floats, with its columns adjacent and no gap between its rows.
  void (*copy_rows)(const Matrix& matrix, float* rows);
  /// Copies rows to columns, which are `column_stride` apart.
  void (*transpose)(const DenseRows& rows, float* columns, std::int64_t column_stride);
  void (*multiply)(const Product& product);
  /// The same on a matrix that is not packed, and one of whose strides is 1. It suits a few rows.
  void (*multiply_unpacked)(const float* left, std::span<const std::int64_t> rows, const Matrix& right,
                            const Store& store);

  /// `weights` is indexed by the window's line, its column, and the channel.
  void (*convolve_depthwise)(const Pixels& input, const Window& window, const float* weights, Lines lines,
                             const Store& store);
  void (*pool)(const Pixels& input, const Window& window, Pooling pooling, Lines lines, const Store& store);

  /// Returns whether all the pixels are finite.
  bool (*transform_inputs)(const Pixels& input, const Window& window, const WinogradTiles& tiles);
  /// `first_pixel` is the row of the result at which `store` starts.
  void (*transform_outputs)(const WinogradTiles& tiles, const Window& window, std::int64_t columns,
                            std::int64_t first_pixel, const Store& store);

  /// Works out a `Store`'s scale and shift.
  void (*fold_norm)(const BatchNorm& norm, float* scale, float* shift);
  /// Takes each element through `store`.
  void (*store_rows)(const DenseRows& input, const Store& store);
  /// The same, after it divides each row by the root of its mean square plus `epsilon`.
  void (*rms_norm)(const DenseRows& input, float epsilon, const Store& store);
  void (*softmax)(const Softmax& work);
  /// One step of one sequence: from the input, forget, cell and output gates, updates `cell` and writes `hidden`.
  void (*lstm_cell)(const float* gates, std::int64_t width, float* cell, float* hidden);
  /// The same for a GRU, whose reset, update and new gates each have a share from the input and one from the state.
  void (*gru_cell)(const float* from_input, const float* from_state, std::int64_t width, float* hidden);
};

}  // namespace cleave::layers
