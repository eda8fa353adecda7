#include "ir/write_watch.h"

#include <c10/core/impl/COW.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "ir/spot_check.h"
#include "support/shared_for.h"

namespace cleave {
namespace {

namespace cow = c10::impl::cow;

std::atomic<std::uint64_t> unseen_writes = 0;

#if __has_include(<c10/core/StorageMaterializer.h>)
/// Resizing gives a storage new memory, and leaves it the hook that ends copy-on-write. LibTorch's own would then fail.
void end_copy_on_write(c10::StorageImpl* storage) {
  if (cow::is_cow_data_ptr(storage->data_ptr())) {
    cow::materialize_cow(storage);
  }
}

bool mark_copy_on_write(c10::StorageImpl& storage) {
  storage.mutable_data();  // Runs such a hook, if one is left.
  if (!cow::lazy_clone_storage(storage)) {
    return false;
  }
  storage.clear_materializer();
  storage.set_materializer(&end_copy_on_write);
  return true;
}
#else
bool mark_copy_on_write(c10::StorageImpl& storage) {
  return static_cast<bool>(cow::lazy_clone_storage(storage));
}
#endif

std::int64_t version_of(c10::TensorImpl& tensor) {
  return tensor.is_inference() ? 0 : tensor.version_counter().current_version();
}

}  // namespace

WriteWatch::~WriteWatch() {
  if (const auto storage = storage_.lock(); storage && cow::is_cow_data_ptr(storage->data_ptr())) {
    storage->mutable_data();  // Ends copy-on-write.
  }
}

std::shared_ptr<WriteWatch> WriteWatch::of(const c10::Storage& storage) {
  return shared_for<WriteWatch>(storage.unsafeGetStorageImpl(), [&] { return std::make_shared<WriteWatch>(storage); });
}

void WriteWatch::note_unseen_writes() {
  ++unseen_writes;
}

/// Records the version of each known tensor on the storage. Returns whether any has changed, or has been freed.
bool WriteWatch::update_versions(const at::Tensor& tensor) {
  bool has_changed = std::erase_if(viewers_, [](const Viewer& each) { return each.tensor.expired(); }) > 0;
  c10::TensorImpl* const own = tensor.unsafeGetTensorImpl();
  if (std::ranges::none_of(viewers_, [&](const Viewer& each) { return each.tensor._unsafe_get_target() == own; })) {
    viewers_.push_back({WeakTensor(tensor.getIntrusivePtr()), version_of(*own)});
  }
  for (Viewer& viewer : viewers_) {
    if (const auto alive = viewer.tensor.lock(); alive && version_of(*alive) != viewer.version) {
      viewer.version = version_of(*alive);
      has_changed = true;
    }
  }
  return has_changed;
}

/// Records a spot check of a known tensor. Returns whether it differs from the last one.
bool WriteWatch::update_spot_check(const at::Tensor& tensor) {
  Viewer& viewer = *std::ranges::find(viewers_, tensor.unsafeGetTensorImpl(),
                                      [](const Viewer& each) { return each.tensor._unsafe_get_target(); });
  const std::optional<std::size_t> last = std::exchange(viewer.spot_check, spot_check_of(tensor));
  return last && last != viewer.spot_check;
}

bool WriteWatch::is_shared(const c10::Storage& storage) const {
  // Once Python has asked for a storage, its object for it stays, and is an owner too.
  const std::int64_t in_python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() == nullptr ? 0 : 1;
  return std::cmp_greater(storage.use_count(), std::max<std::int64_t>(trusted_.use_count() - 1, 1) + in_python);
}

std::optional<std::uint64_t> WriteWatch::generation(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const c10::Storage& storage = tensor.storage();
  const bool has_new_version = update_versions(tensor);
  if (update_spot_check(tensor) || has_new_version || !cow::is_cow_data_ptr(storage.data_ptr())) {
    ++generation_;
  }
  return mark(storage, viewers_.size());
}

std::optional<std::uint64_t> WriteWatch::generation_of_mark(const c10::Storage& storage) {
  const std::scoped_lock lock(mutex_);
  if (!cow::is_cow_data_ptr(storage.data_ptr())) {
    ++generation_;
    if (!mark(storage, 1)) {
      return std::nullopt;
    }
  }
  if (was_shared_when_marked_) {
    ++generation_;
    was_shared_when_marked_ = is_shared(storage);
  }
  return was_shared_when_marked_ ? std::nullopt : std::optional(generation_ + unseen_writes);
}

std::optional<std::uint64_t> WriteWatch::mark(const c10::Storage& storage, std::size_t known_tensors) {
  // `numpy()` forbids resizing, and its array keeps a tensor of its own on the storage.
  const bool may_be_exported = !storage.resizable() && storage.use_count() > known_tensors;
  if (may_be_exported) {
    ++generation_;
    return std::nullopt;
  }
  if (!cow::is_cow_data_ptr(storage.data_ptr())) {
    was_shared_when_marked_ = is_shared(storage);
    if (!mark_copy_on_write(*storage.unsafeGetStorageImpl())) {
      return std::nullopt;
    }
  }
  return generation_ + unseen_writes;
}

}  // namespace cleave
