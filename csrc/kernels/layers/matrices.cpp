#include "kernels/layers/matrices.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "ir/in_parallel.h"
#include "ir/write_watch.h"
#include "kernels/derived.h"

namespace cleave::layers {
namespace {

/// A block's rows take about this many floats in each pass, which leaves them in the second-level cache.
constexpr std::int64_t kBlockFloats = 64 << 10;
constexpr std::int64_t kMostBlockRows = 384;
constexpr std::int64_t kMostBlockColumns = 768;
/// Weights of up to this many floats stay in the cache from block to block.
constexpr std::int64_t kSmallWeights = 32 << 10;
constexpr std::int64_t kLargeWeights = 512 << 10;
/// With this many rows, the arithmetic takes longer than reading the weights from memory.
constexpr std::int64_t kRowsThatHideReads = 24;

/// Cuts `count` into equal pieces of at most `most`, whose number is a multiple of `threads`. Returns their size.
std::int64_t piece_size(std::int64_t count, std::int64_t most, std::int64_t threads, std::int64_t multiple) {
  const std::int64_t pieces = round_up((count + most - 1) / most, threads);
  return round_up((count + pieces - 1) / pieces, multiple);
}

std::int64_t offset_of_row(const LeftSide& left, std::int64_t row) {
  std::int64_t offset = 0;
  for (std::size_t dim = left.sizes.size(); dim-- > 0; row /= left.sizes[dim]) {
    offset += row % left.sizes[dim] * left.strides[dim];
  }
  return offset;
}

void find_rows(const LeftSide& left, std::int64_t first, std::span<std::int64_t> offsets) {
  const std::int64_t length = left.sizes.empty() ? 1 : left.sizes.back();
  const std::int64_t stride = left.sizes.empty() ? 0 : left.strides.back();
  for (std::int64_t done = 0; done < std::ssize(offsets);) {
    const std::int64_t end = std::min(std::ssize(offsets), done + length - ((first + done) % length));
    for (std::int64_t offset = offset_of_row(left, first + done); done < end; ++done, offset += stride) {
      offsets[done] = offset;
    }
  }
}

Matrix columns_of(Matrix matrix, std::int64_t first, std::int64_t count) {
  matrix.data = static_cast<const char*>(matrix.data) + (first * matrix.column_stride * c10::elementSize(matrix.dtype));
  matrix.columns = count;
  return matrix;
}

/// Whether a product that has no packed copy of this matrix uses `multiply_by_panels`. Each panel's weights are then
/// one run of memory.
bool is_packed_by_panels(const Matrix& matrix) {
  return matrix.depth_stride == 1 && matrix.column_stride == matrix.depth &&
         matrix.depth * matrix.columns > kSmallWeights;
}

/// Does `block` for the columns of `right` from `first` on. It packs one panel at a time, and prefetches the next one's
/// weights during the arithmetic.
void multiply_by_panels(const Product& block, const Matrix& right, std::int64_t first, const LayerRoutines& routines) {
  float* const panel = thread_buffer(Buffer::kPanels, packed_size(right.depth, routines.panel_width));
  Product product = block;
  product.panels = panel;
  for (std::int64_t done = 0; done < block.columns; done += product.columns) {
    product.columns = std::min(routines.panel_width, block.columns - done);
    product.store = from_column(block.store, done);
    const std::int64_t end = first + done + product.columns;
    const Matrix next = columns_of(right, end, std::min(routines.panel_width, right.columns - end));
    product.upcoming_memory = {static_cast<const char*>(next.data),
                               next.columns * next.depth * c10::elementSize(next.dtype)};
    routines.pack(columns_of(right, first + done, product.columns), panel);
    routines.multiply(product);
  }
}

}  // namespace

Matrix matrix_in(const at::Tensor& tensor, bool transposed, std::int64_t offset) {
  const std::int64_t terms = transposed ? -1 : -2;
  const std::int64_t columns = transposed ? -2 : -1;
  return {static_cast<const char*>(tensor.const_data_ptr()) + (offset * tensor.element_size()),
          tensor.scalar_type(),
          tensor.size(terms),
          tensor.size(columns),
          tensor.stride(terms),
          tensor.stride(columns)};
}

at::Tensor allocate_packed(std::int64_t floats) {
  // Each call reads all the weights, and small pages would stop the processor's prefetching at each of their ends.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t bytes = floats * sizeof(float);
  void* data = nullptr;
  if (bytes < kHugePage || posix_memalign(&data, kHugePage, bytes) != 0) {
    return at::detail::empty_cpu({floats}, c10::kFloat);
  }
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return at::from_blob(data, {floats}, std::free, c10::TensorOptions(c10::kFloat));
}

void add_stretch(Stretches& stretches, std::int64_t offset, std::int64_t length) {
  const std::int64_t piece = piece_size(length, kTermsInAPass, 1, kColumnPadding);
  for (std::int64_t done = 0; done < length; done += piece) {
    stretches.push_back({offset + done, std::min(piece, length - done)});
  }
}

LeftSide rows_of(at::Tensor& tensor) {
  if (tensor.scalar_type() != c10::kFloat || (tensor.stride(-1) != 1 && tensor.size(-1) > 1)) {
    tensor = tensor.to(c10::kFloat, /*non_blocking=*/false, /*copy=*/true, c10::MemoryFormat::Contiguous);
  }
  const std::size_t rank = tensor.dim();
  LeftSide left{tensor.const_data_ptr<float>(),
                c10::DimVector(tensor.sizes().slice(0, rank - 1)),
                c10::DimVector(tensor.strides().slice(0, rank - 1)),
                {}};
  add_stretch(left.stretches, 0, tensor.size(-1));
  return left;
}

RightSide weight_side(const at::Tensor& weight, bool transposed, std::int64_t rows, const LayerRoutines& routines,
                      std::shared_ptr<const Tensors>& packed, Uses uses) {
  const Matrix matrix = matrix_in(weight, transposed);
  // A packed copy is in float32, which for a language model in bfloat16 would take twice the memory of the model.
  if ((matrix.depth_stride == 1 && rows <= kFewRows) || matrix.dtype != c10::kFloat) {
    return {matrix};
  }
  packed = derived_from({&weight, 1}, {&routines, (2 * static_cast<int>(uses)) + (transposed ? 1 : 0)}, [&] {
    // If each call had to read the weight to check a copy, it is quicker to keep none and to pack it on the way.
    if (uses == Uses::kOnce && is_packed_by_panels(matrix) && !WriteWatch::is_quick_for(weight.storage())) {
      return Tensors();
    }
    const at::Tensor panels = allocate_packed(packed_size(matrix.depth, matrix.columns));
    routines.pack(matrix, panels.mutable_data_ptr<float>());
    return Tensors{panels};
  });
  return {matrix, packed && !packed->empty() ? packed->front().const_data_ptr<float>() : nullptr};
}

bool is_left_to_aten([[maybe_unused]] c10::ScalarType dtype, [[maybe_unused]] std::int64_t rows) {
#ifdef __x86_64__
  return dtype == c10::kBFloat16 && rows > kFewRows && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

std::int64_t threads_for(double multiply_adds) {
  constexpr double kWorthAThread = 1 << 17;  // A few microseconds, which is what waking one takes.
  const double threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  return static_cast<std::int64_t>(std::clamp(multiply_adds / kWorthAThread, 1.0, threads));
}

void share_work(std::int64_t count, std::int64_t threads, c10::function_ref<void(std::int64_t)> work) {
  in_parallel(count, std::max<std::int64_t>(count / threads, 1), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t item = first; item < end; ++item) {
      work(item);
    }
  });
}

void multiply(const LeftSide& left, const RightSide& right, const Epilogue& epilogue, const LayerRoutines& routines) {
  constexpr std::int64_t kTileRows = 6;
  const std::int64_t rows = c10::multiply_integers(left.sizes);
  const std::int64_t depth = right.matrix.depth;
  const std::int64_t columns = right.matrix.columns;
  const bool is_unpacked = right.panels == nullptr && rows <= kFewRows &&
                           (right.matrix.depth_stride == 1 || right.matrix.column_stride == 1);
  const bool packs = right.panels == nullptr && !is_unpacked;
  const bool packs_panels = packs && is_packed_by_panels(right.matrix);
  const bool packs_blocks = packs && !packs_panels;
  const std::int64_t threads =
      threads_for(static_cast<double>(std::max(rows, kFewRows)) * depth * columns * right.groups);

  // Threads that divide the rows find those in their own caches, from the layer before, but each reads all the weights.
  const bool has_large_side =
      columns > rows && (rows < threads * kRowsThatHideReads || depth * columns > kLargeWeights);
  const bool by_columns = right.groups == 1 &&
                          (has_large_side || packs_blocks || (packs_panels && rows <= kMostBlockRows)) &&
                          columns >= threads * routines.panel_width;
  const bool has_small_weights = depth * columns <= kSmallWeights;
  const std::int64_t row_floats =
      std::min(depth, kTermsInAPass) + (has_small_weights ? std::min(depth + columns, kMostBlockColumns) : 0);
  const std::int64_t most_rows = packs_panels ? kMostBlockRows : std::min(kBlockFloats / row_floats, kMostBlockRows);
  const std::int64_t most_columns =
      packs_blocks ? std::clamp(kBlockFloats / depth, 4 * kColumnPadding, kMostBlockColumns) : kMostBlockColumns;
  const std::int64_t height = piece_size(rows, most_rows, by_columns ? 1 : threads, kTileRows);
  const std::int64_t width = piece_size(columns, most_columns, by_columns ? threads : 1, routines.panel_width);
  const std::int64_t down = (rows + height - 1) / height;
  const std::int64_t across = (columns + width - 1) / width;

  const auto multiply_block = [&](std::int64_t item, std::int64_t& packed_column) {
    const std::int64_t strip = by_columns ? item / down : item % (across * right.groups);
    const std::int64_t row = (by_columns ? item % down : item / (across * right.groups)) * height;
    const std::int64_t group = strip / across;
    const std::int64_t column = strip % across * width;
    const Block block{left.first_row + row, std::min(height, rows - row), (group * columns) + column,
                      std::min(width, columns - column)};
    std::array<std::int64_t, kMostBlockRows> offsets;
    const std::span starts(offsets.data(), block.rows);
    find_rows(left, row, starts);
    epilogue.run(block, [&](const Store& store) {
      if (is_unpacked) {
        routines.multiply_unpacked(left.data, starts, columns_of(right.matrix, column, block.columns), store);
        return;
      }
      Product product{left.data + (group * left.group_stride),
                      starts,
                      {left.stretches.data(), left.stretches.size()},
                      nullptr,
                      depth,
                      block.columns,
                      store};
      if (packs_panels) {
        multiply_by_panels(product, right.matrix, column, routines);
        return;
      }
      if (packs_blocks) {
        float* const panels = thread_buffer(Buffer::kPanels, packed_size(depth, width));
        if (std::exchange(packed_column, column) != column) {
          routines.pack(columns_of(right.matrix, column, block.columns), panels);
        }
        product.panels = panels;
      } else {
        product.panels = right.panels + (group * packed_size(depth, columns)) + (column * depth);
        const bool is_strip_done = !by_columns || row + height >= rows;
        product.upcoming = is_strip_done && column + width < columns ? product.panels + (width * depth) : nullptr;
      }
      if (has_small_weights && left.stretches.size() == 1 &&
          starts.back() - starts.front() == (block.rows - 1) * depth && row + (2 * height) <= rows) {
        product.upcoming_memory = {reinterpret_cast<const char*>(left.data + offset_of_row(left, row + height)),
                                   height * depth * sizeof(float)};
      }
      routines.multiply(product);
    });
  };
  const std::int64_t blocks = down * across * right.groups;
  in_parallel(blocks, std::max<std::int64_t>(blocks / threads, 1), [&](std::int64_t first, std::int64_t end) {
    std::int64_t packed_column = -1;
    for (std::int64_t item = first; item < end; ++item) {
      multiply_block(item, packed_column);
    }
  });
}

}  // namespace cleave::layers
