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
/// off whenever it hands out a pointer to write through. A pointer that is kept, as by DLPack, can still be written
/// through once the mark is back on. Only a spot check of the contents can show that.
class WriteWatch : Immovable {
 public:
  explicit WriteWatch(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}
  ~WriteWatch();

  /// The storage's one watch. A second would put the mark back on, and so hide a write from the first.
  static std::shared_ptr<WriteWatch> of(const c10::Storage& storage);

  /// Changes the generation of every storage, after writes through pointers that were taken before the mark.
  static void note_unseen_writes();

  [[nodiscard]] bool has_lost_its_storage() const { return storage_.expired(); }

  [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
    return storage_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
  }

  /// A number that changes whenever the storage of `tensor` may have been written to. Nothing if writes cannot be
  /// detected, as in memory that NumPy shares.
  std::optional<std::uint64_t> generation(const at::Tensor& tensor);

  /// Counts one tensor on the storage as the model's own, for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> trust_a_tensor() const { return trusted_; }

  /// `generation` by the mark alone, for a caller that compares versions itself. It keeps no reference to a tensor.
  /// It also gives nothing for as long as a tensor that is not trusted shares the storage, if that was so when the mark
  /// was put on. A DLPack capsule may be what holds that tensor.
  std::optional<std::uint64_t> generation_of_mark(const c10::Storage& storage);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// A tensor on the storage, with its last known version. Loaded tensors that share a storage have separate counters.
  struct Viewer {
    WeakTensor tensor;
    std::int64_t version;
    std::optional<std::size_t> spot_check{};
  };

  [[nodiscard]] bool is_shared(const c10::Storage& storage) const;
  bool update_versions(const at::Tensor& tensor);
  bool update_spot_check(const at::Tensor& tensor);
  std::optional<std::uint64_t> mark(const c10::Storage& storage, std::size_t known_tensors);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::mutex mutex_;
  std::vector<Viewer> viewers_;
  std::uint64_t generation_ = 0;
  std::shared_ptr<void> trusted_ = std::make_shared<char>();  ///< It has one more owner for each trusted tensor.
  bool was_shared_when_marked_ = false;
};

}  // namespace cleave
