#include "ir/in_parallel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace cleave {

/// `at::parallel_for` is a template, and would need this build to use LibTorch's own OpenMP. TensorIterator's loop is
/// compiled into LibTorch, so this iterates over a dummy tensor of one byte per item, and turns addresses into indices.
void in_parallel(std::int64_t count, std::int64_t grain, c10::function_ref<void(std::int64_t, std::int64_t)> work) {
  if (count <= grain || at::get_num_threads() == 1 || at::in_parallel_region()) {
    work(0, count);
    return;
  }
  const at::Tensor items = at::detail::empty_cpu({count}, c10::kByte);
  at::TensorIterator iterator = at::TensorIteratorConfig().add_const_input(items).build();
  const auto* const first = static_cast<const char*>(items.const_data_ptr());
  iterator.for_each([&](char** data, const std::int64_t* /*strides*/, std::int64_t size,
                        std::int64_t /*rows*/) { work(data[0] - first, data[0] - first + size); },
                    grain);
}

}  // namespace cleave
