#include "kernels/arena.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

namespace cleave {
namespace {

class Arena {
 public:
  /// Never destroyed, as a tensor may outlive any static object.
  static Arena& instance() {
    static auto* const arena = new Arena();
    return *arena;
  }

  void* take(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& each) { return each.second >= size; });
    if (gap == gaps_.end()) {
      return nullptr;
    }
    const auto [start, room] = *gap;
    gaps_.erase(gap);
    if (room > size) {
      gaps_.emplace(start + size, room - size);
    }
    blocks_.emplace(start, size);
    has_idle_pages_ = true;
    return start;
  }

  void give_back(void* block) {
    const std::scoped_lock lock(mutex_);
    auto gap = gaps_.insert(blocks_.extract(static_cast<char*>(block))).position;
    if (gap != gaps_.begin()) {
      gap = join(std::prev(gap)) ? std::prev(gaps_.upper_bound(static_cast<char*>(block))) : gap;
    }
    join(gap);
  }

  void release_idle_pages() {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_idle_pages_, false)) {
      return;
    }
    for (auto [start, size] : gaps_) {
      if (void* first = start; std::align(kHugePage, kHugePage, first, size) != nullptr) {
        madvise(first, size / kHugePage * kHugePage, MADV_DONTNEED);
      }
    }
  }

 private:
  using Ranges = std::map<char*, std::size_t>;

  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  Arena() {
    std::size_t size = kArenaBytes + kHugePage;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start != MAP_FAILED && std::align(kHugePage, kArenaBytes, start, size) != nullptr) {
      madvise(start, kArenaBytes, MADV_HUGEPAGE);
      gaps_.emplace(static_cast<char*>(start), kArenaBytes);
    }
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  /// Merges a gap with the next one, if they touch. Returns whether they did.
  bool join(Ranges::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) {
      return false;
    }
    gap->second += next->second;
    gaps_.erase(next);
    return true;
  }

  std::mutex mutex_;
  Ranges gaps_;
  Ranges blocks_;
  bool has_idle_pages_ = false;
};

void free_in_arena(void* block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  Arena::instance().give_back(block);
}

}  // namespace

std::size_t room_in_arena(std::size_t bytes) {
  constexpr std::size_t kSmallestBlock = std::size_t{64} << 10;
  // An odd number of quarter pages keeps a layer's input and result off the same cache sets.
  constexpr std::size_t kUnit = 1 << 10;
  return bytes < kSmallestBlock ? 0 : (((bytes + kUnit - 1) / kUnit) | 1U) * kUnit;
}

c10::DataPtr allocate_in_arena(std::size_t bytes) {
  const std::size_t size = room_in_arena(bytes);
  void* const block = size == 0 ? nullptr : Arena::instance().take(size);
  if (block == nullptr) {
    return {};
  }
  c10::profiledCPUMemoryReporter().New(block, bytes);
  return {block, block, &free_in_arena, c10::Device(c10::kCPU)};
}

void release_idle_pages() {
  Arena::instance().release_idle_pages();
}

}  // namespace cleave
