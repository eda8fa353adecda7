#pragma once

#include "kernels/elementwise.h"
#include "kernels/layers/routines.h"
#include "kernels/recipe.h"

namespace cleave::layers {

/// A rectangle of a result.
struct Block {
  std::int64_t row;
  std::int64_t rows;
  std::int64_t column;
  std::int64_t columns;
};

/// The same store, for the columns from `column` on.
Store from_column(Store store, std::int64_t column);

/// Each thread has one buffer for each of these uses, which grows as needed and holds what it last did.
enum class Buffer : std::uint8_t { kSums, kPanels, kValuePanels, kScores, kSpread, kProducts, kCount };
float* thread_buffer(Buffer use, std::int64_t floats);

/// The elementwise operators that follow a layer in its group. They run on each block of its sums, while that is still
/// in the cache.
class Chain {
 public:
  /// The chain of a recipe's operations from `first` up to `end`, on the result of the one before. Null if the kernels
  /// lack one of them, or if one reads an earlier result.
  static std::unique_ptr<Chain> make(const Recipe& recipe, std::size_t first, std::size_t end);

  Chain(Expression for_float, Expression for_bfloat16, std::size_t sums);

 private:
  friend class Epilogue;

  /// A chain that a `Store` can do by itself, in registers.
  struct InStore {
    std::optional<std::size_t> residual{};  ///< Its index among the group's tensors.
    Store limits{};
  };

  static std::optional<InStore> as_store(const Expression& expression, std::size_t sums);

  Compiled for_float_;
  Compiled for_bfloat16_;
  std::size_t sums_;  ///< The index that the sums have among the expression's tensors: one past the group's own.
  std::optional<InStore> in_store_;
};

/// What becomes of a layer's sums in one call: the bias or the batch norm, the chain, and the store into the result.
class Epilogue {
 public:
  /// The sums as ATen would have them.
  struct Shape {
    c10::IntArrayRef sizes;
    c10::ScalarType dtype;
    c10::IntArrayRef order;  ///< The dimensions that number the rows, outermost first, and then the columns' one.
    c10::IntArrayRef original_order;  ///< Their order in the original's memory. Empty if that cannot show.
  };

  /// Nullopt if the chain would raise, or would change the shape, the dtype or the layout of the sums. `result` has
  /// any strides. Without one, each block's result stays where its sums are.
  static std::optional<Epilogue> make(const Chain& chain, const Arguments& arguments, const Shape& shape,
                                      const at::Tensor& result, const Machine& machine);

  /// An epilogue without a chain, for a matrix of floats.
  explicit Epilogue(const Store& whole) : whole_(whole) {}

  /// Has each column's sums multiplied and shifted before the chain. Each is a vector of any float type, or undefined.
  void scale_and_shift(const at::Tensor& scale, const at::Tensor& shift);
  /// The same for a layer's bias, and the batch norm after it.
  void normalise(const at::Tensor& bias, const std::array<at::Tensor, 4>& weight_bias_mean_variance, double epsilon);

  /// Calls `compute` to put a block's sums through a store, and then finishes the block.
  void run(const Block& block, c10::function_ref<void(const Store&)> compute) const;

  /// Runs the chain on a block of sums.
  void finish(const Block& block, float* sums, std::int64_t stride) const;

 private:
  /// A tensor of the chain, broadcast to the result. The strides are in bytes, and follow `sizes_`.
  struct Stream {
    char* data = nullptr;  ///< Null for the sums.
    c10::DimVector strides{};
  };

  [[nodiscard]] bool is_dense_matrix(const Stream& stream) const;
  void merge_dimensions();

  Store whole_;              ///< For the first block. Its `data` is null if the sums go through a buffer.
  float* planes_ = nullptr;  ///< Contiguous images of floats, into which each finished block is transposed.
  std::int64_t plane_size_ = 0;
  at::Tensor scale_;
  at::Tensor shift_;
  const Machine* machine_ = nullptr;
  const Code* code_ = nullptr;  ///< Null if `whole_` does it all.
  Constants constants_;
  c10::DimVector sizes_;  ///< Of the rows' dimensions, and then of the columns.
  c10::SmallVector<Stream, 4> streams_;
};

}  // namespace cleave::layers
