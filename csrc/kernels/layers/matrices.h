#pragma once

#include "kernels/layers/epilogue.h"

/// Matrix products, cut into blocks for the cache and the threads. The order of each sum depends on neither.
namespace cleave::layers {

/// Up to this many rows, a product is bound by reading its right side, which then need not be packed.
inline constexpr std::int64_t kFewRows = 4;

/// With fewer columns than this, most of a vector's lanes would idle.
inline constexpr std::int64_t kFewestColumns = 4;

inline std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

/// The floats that a packed matrix takes.
inline std::int64_t packed_size(std::int64_t depth, std::int64_t columns) {
  return depth * round_up(columns, kColumnPadding);
}

/// The last two dimensions of a tensor, at an offset in elements. With `transposed`, the columns come first.
Matrix matrix_in(const at::Tensor& tensor, bool transposed, std::int64_t offset = 0);

/// Uninitialised room for packed weights.
at::Tensor allocate_packed(std::int64_t floats);

using Stretches = c10::SmallVector<Stretch, 16>;

/// Appends consecutive terms, in equal pieces if one pass does not take them.
void add_stretch(Stretches& stretches, std::int64_t offset, std::int64_t length);

/// The left side of a product. Its rows are numbered through dimensions with these sizes and strides.
struct LeftSide {
  const float* data;
  c10::DimVector sizes;
  c10::DimVector strides;
  Stretches stretches;
  std::int64_t group_stride = 0;  ///< Between the terms of one group of columns and those of the next.
  std::int64_t first_row = 0;     ///< The row of the result that the first one gives.
};

/// The rows of a tensor, as floats. `tensor` is replaced by a copy if they are not, or have gaps.
LeftSide rows_of(at::Tensor& tensor);

struct RightSide {
  Matrix matrix;                  ///< Of one group.
  const float* panels = nullptr;  ///< If null, each block packs what it needs.
  std::int64_t groups = 1;        ///< More than one only if packed.
};

/// How often one call multiplies with a weight.
enum class Uses : std::uint8_t { kOnce, kInEachStep };

/// A weight as the right side of a product with so many rows. `packed` keeps the packed copy alive.
RightSide weight_side(const at::Tensor& weight, bool transposed, std::int64_t rows, const LayerRoutines& routines,
                      std::shared_ptr<const Tensors>& packed, Uses uses = Uses::kOnce);

/// Whether this processor multiplies bfloat16 itself, in which case LibTorch is quicker at all but a few rows.
bool is_left_to_aten(c10::ScalarType dtype, std::int64_t rows);

/// The threads among which work of so many multiply-adds is worth sharing.
std::int64_t threads_for(double multiply_adds);

/// Calls `work` for each number below `count`, on that many threads.
void share_work(std::int64_t count, std::int64_t threads, c10::function_ref<void(std::int64_t)> work);

void multiply(const LeftSide& left, const RightSide& right, const Epilogue& epilogue, const LayerRoutines& routines);

}  // namespace cleave::layers
