#include "ir/write_watch.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/COW.h>

#include <algorithm>
#include <atomic>
#include <utility>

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

Memory memory_of(const c10::Storage& storage) {
  const auto* const data = static_cast<const char*>(storage.data());
  return {data, data == nullptr ? 0 : storage.nbytes()};
}

/// The part of its storage from a tensor's first element to its last.
Memory part_of(Memory storage, const at::Tensor& tensor) {
  const std::size_t start = std::min<std::size_t>(tensor.storage_offset() * tensor.element_size(), storage.size());
  const std::size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  return storage.subspan(start, std::min(size, storage.size() - start));
}

}  // namespace

WriteWatch::~WriteWatch() {
  if (const auto storage = storage_.lock(); storage && !viewers_.empty() && cow::is_cow_data_ptr(storage->data_ptr())) {
    storage->mutable_data();  // Ends copy-on-write.
  }
}

std::shared_ptr<WriteWatch> WriteWatch::of(const c10::Storage& storage) {
  return shared_for<WriteWatch>(storage.unsafeGetStorageImpl(), [&] { return std::make_shared<WriteWatch>(storage); });
}

bool WriteWatch::is_quick_for(const c10::Storage& storage) {
  return ContentWatch::is_quick_for(memory_of(storage));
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

/// Returns whether the tensor's memory has changed, or has not been seen before.
bool WriteWatch::update_contents(const at::Tensor& tensor) {
  const Memory whole = memory_of(tensor.storage());
  if (contents_ && contents_->is_of(whole)) {
    return contents_->has_changed(part_of(whole, tensor));
  }
  contents_.emplace(whole);
  return true;
}

std::optional<std::uint64_t> WriteWatch::generation(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (const std::uint64_t noted = unseen_writes; std::exchange(unseen_writes_, noted) != noted) {
    contents_.reset();
    ++generation_;
  }
  if (tensor.is_cpu()) {
    return update_contents(tensor) ? ++generation_ : generation_;
  }
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const bool is_marked = cow::is_cow_data_ptr(storage.data_ptr());
  if (update_versions(tensor) || !is_marked) {
    ++generation_;
  }
  return is_marked || mark_copy_on_write(storage) ? std::optional(generation_) : std::nullopt;
}

}  // namespace cleave
