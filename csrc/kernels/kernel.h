#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <list>
#include <map>
#include <shared_mutex>

#include "kernels/machine.h"

namespace cleave {

using Tensors = c10::SmallVector<at::Tensor, 8>;

/// The inputs of one call of a fused group.
struct Arguments {
  /// A tensor that nothing else refers to may be overwritten, and returned as an output.
  Tensors tensors;
  c10::SmallVector<std::int64_t, 4> ints{};
  c10::SmallVector<double, 4> floats{};
};

/// Fewer elements than this are not worth a second thread.
inline constexpr std::int64_t kGrain = 16384;

/// Whether nothing else can see a dense tensor's memory, and it is just like a new one.
bool can_hold_a_result(const at::Tensor& tensor);

/// Memory for a result, or for the meta device none.
at::Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype, c10::Device device);

/// Calls `work` on ranges that cover `count` items, on ATen's threads if there are more than `grain`.
void in_parallel(std::int64_t count, std::int64_t grain, c10::function_ref<void(std::int64_t, std::int64_t)> work);

/// An expression, and its code for each set of dtypes that it has met. Threads may share one.
class Compiled {
 public:
  explicit Compiled(Expression expression) : expression_(std::move(expression)) {}

  [[nodiscard]] const Expression& expression() const { return expression_; }

  /// Null if the kernels cannot take these dtypes.
  const Code* code_for(std::span<const TensorType> types) const;

  using Strides = std::optional<std::vector<c10::DimVector>>;

  /// What `work_out` gives for tensors of these sizes and strides, remembered for the last few.
  Strides strides_for(const Tensors& tensors, c10::function_ref<Strides()> work_out) const;

 private:
  struct Entry {
    std::vector<TensorType> types;
    c10::ScalarType default_dtype;
    std::optional<Code> code;
  };

  Expression expression_;
  mutable std::shared_mutex mutex_;
  mutable std::list<Entry> entries_;
  mutable std::map<std::vector<std::int64_t>, Strides> strides_;
};

}  // namespace cleave
