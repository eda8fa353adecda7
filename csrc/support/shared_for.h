#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace cleave {

/// The object that all who ask with the same key share, for as long as any of them keeps it. Thread-safe.
template <class T, class Key, class Make>
std::shared_ptr<T> shared_for(const Key& key, const Make& make) {
  static std::mutex mutex;
  static std::map<Key, std::weak_ptr<T>> all;
  static std::size_t sweep_at = 0;
  const std::scoped_lock lock(mutex);
  if (all.size() >= sweep_at) {
    std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
    sweep_at = (2 * all.size()) + 64;
  }
  std::weak_ptr<T>& known = all[key];
  std::shared_ptr<T> object = known.lock();
  if (!object) {
    known = object = make();
  }
  return object;
}

}  // namespace cleave
