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
  /// A tensor that nothing else refers to may be overwritten, and returned as an output. None is an undefined one.
  Tensors tensors;
  c10::SmallVector<std::int64_t, 4> ints{};
  c10::SmallVector<double, 4> floats{};
  bool uses_arena = true;  ///< For a chain's results.
};

/// Fewer elements than this are not worth a second thread.
inline constexpr std::int64_t kGrain = 16384;

TensorType type_of(const at::Tensor& tensor);

/// Whether a dense input can be reused as an output: nothing else refers to its memory, and it acts like a new tensor.
bool can_hold_a_result(const at::Tensor& tensor);

/// An uninitialised tensor for a result, on the host or the meta device.
at::Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype, c10::Device device,
                    bool uses_arena = true);

/// An expression, with a cache of its compiled code for each combination of input dtypes. Thread-safe.
class Compiled {
 public:
  explicit Compiled(Expression expression) : expression_(std::move(expression)) {}

  [[nodiscard]] const Expression& expression() const { return expression_; }

  /// Returns the code for these input types, compiled on first use. Null if the kernels do not support them.
  const Code* code_for(std::span<const TensorType> types) const;

  using Strides = std::optional<std::vector<c10::DimVector>>;

  /// Returns the outputs' strides from `work_out`, which are cached by the sizes and strides of `tensors`.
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
