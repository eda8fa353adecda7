#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>

#include "support/immovable.h"

namespace cleave {

/// Notices writes to one storage. Threads may share one.
///
/// A tensor's version misses writes through `.data`, by fused optimizers, to a norm's statistics and in inference mode.
/// So the storage is also marked copy-on-write, with no other owner. That copies nothing, and LibTorch takes the mark
/// off whenever it hands out a pointer to write through.
class WriteWatch : Immovable {
 public:
  explicit WriteWatch(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}
  ~WriteWatch();

  [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
    return storage_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
  }

  /// A number that changes whenever the storage of `tensor` may have been written to. Nothing if writes cannot be
  /// detected, as in memory that NumPy shares.
  std::optional<std::uint64_t> generation(const at::Tensor& tensor);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// A tensor on the storage, with its last known version. Loaded tensors that share a storage have separate counters.
  struct Viewer {
    WeakTensor tensor;
    std::int64_t version;
  };

  bool update_versions(const at::Tensor& tensor);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::mutex mutex_;
  std::vector<Viewer> viewers_;
  std::uint64_t generation_ = 0;
};

}  // namespace cleave
