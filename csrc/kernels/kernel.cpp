#include "kernels/kernel.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>

#include "kernels/arena.h"

namespace cleave {

TensorType type_of(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {c10::ScalarType::Undefined};
  }
  const Rank low = tensor.unsafeGetTensorImpl()->is_wrapped_number() ? Rank::kNumber : Rank::kNoDimensions;
  return {tensor.scalar_type(), tensor.dim() > 0 ? Rank::kDimensions : low};
}

bool can_hold_a_result(const at::Tensor& tensor) {
  // A tensor over the caller's own buffer is not resizable, and one that is copied on write has another context.
  return tensor.use_count() == 1 && tensor.is_cpu() && tensor.has_storage() && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable() && !tensor.requires_grad() && tensor.storage().nbytes() == tensor.nbytes() &&
         tensor.is_inference() == c10::InferenceMode::is_enabled() &&
         tensor.storage().data_ptr().get() == tensor.storage().data_ptr().get_context();
}

at::Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype, c10::Device device,
                    bool uses_arena) {
  if (device.is_meta()) {
    return at::detail::empty_strided_meta(sizes, strides, dtype);
  }
  std::size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  if (c10::DataPtr block = uses_arena ? allocate_in_arena(bytes) : c10::DataPtr()) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(block), c10::GetCPUAllocator(),
                         /*resizable=*/true);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return tensor;
  }
  at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
  // From this size on, malloc always maps new memory. Ask for huge pages, or page faults would outlast the kernel.
  constexpr std::size_t kAlwaysMapped = std::size_t{32} << 20;
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (void* data = tensor.data_ptr();
      bytes >= kAlwaysMapped && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

const Code* Compiled::code_for(std::span<const TensorType> types) const {
  const c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  const auto code_of = [](const Entry& entry) { return entry.code ? &*entry.code : nullptr; };
  {
    const std::shared_lock lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.default_dtype == default_dtype && std::ranges::equal(entry.types, types)) {
        return code_of(entry);
      }
    }
  }
  Entry entry{{types.begin(), types.end()}, default_dtype, compile(expression_, types)};
  const std::unique_lock lock(mutex_);
  return code_of(entries_.emplace_back(std::move(entry)));
}

Compiled::Strides Compiled::strides_for(const Tensors& tensors, c10::function_ref<Strides()> work_out) const {
  constexpr std::size_t kRemembered = 64;
  std::vector<std::int64_t> key;
  key.reserve(tensors.size() * 10);
  for (const at::Tensor& tensor : tensors) {
    key.push_back(tensor.dim());
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  }
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = strides_.find(key); found != strides_.end()) {
      return found->second;
    }
  }
  const Strides strides = work_out();
  const std::unique_lock lock(mutex_);
  if (strides_.size() >= kRemembered) {
    strides_.clear();
  }
  return strides_[key] = strides;
}

}  // namespace cleave
