#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>

#include "ir/content_watch.h"
#include "support/immovable.h"

namespace cleave {

/// Notices writes to one storage. Threads may share one.
///
/// On the host, it watches the contents, and so also sees writes through pointers that LibTorch knows nothing of.
///
/// On another device it has only what LibTorch knows. A tensor's version misses writes through `.data`, by fused
/// optimizers, to a norm's statistics and in inference mode. So the storage is also marked copy-on-write, with no other
/// owner. That copies nothing, and LibTorch takes the mark off whenever it hands out a pointer to write through.
class WriteWatch : Immovable {
 public:
  explicit WriteWatch(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}
  ~WriteWatch();

  /// The storage's one watch. A second would put the mark back on, and so hide a write from the first.
  static std::shared_ptr<WriteWatch> of(const c10::Storage& storage);

  /// Whether `generation` can do without reading a storage on the host. Ask after its first call.
  static bool is_quick_for(const c10::Storage& storage);

  /// Changes the generation of every storage, after writes that no watch can see.
  static void note_unseen_writes();

  [[nodiscard]] bool has_lost_its_storage() const { return storage_.expired(); }

  [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
    return storage_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
  }

  /// A number that changes whenever `tensor` may have been written to. Nothing if writes cannot be detected, which is
  /// never so on the host. Only off the host does the watch keep a weak reference to the tensor.
  std::optional<std::uint64_t> generation(const at::Tensor& tensor);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// A tensor on the storage, with its last known version. Loaded tensors that share a storage have separate counters.
  struct Viewer {
    WeakTensor tensor;
    std::int64_t version;
  };

  bool update_contents(const at::Tensor& tensor);
  bool update_versions(const at::Tensor& tensor);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::mutex mutex_;
  std::uint64_t generation_ = 0;
  std::uint64_t unseen_writes_ = 0;  ///< The calls of `note_unseen_writes` that `generation_` covers.
  std::optional<ContentWatch> contents_;
  std::vector<Viewer> viewers_;
};

}  // namespace cleave
