#pragma once

#include <cstdint>
#include <vector>

#include "support/page_watch.h"

namespace cleave {

/// Notices every change to some memory on the host, whatever pointer or process made it.
///
/// It keeps a checksum of each block of 4 KiB, and compares those. That reads all of the memory, so it skips the blocks
/// that a `PageWatch` vouches for. Not thread-safe.
class ContentWatch {
 public:
  explicit ContentWatch(Memory memory);

  /// Whether a watch can do without reading this memory in each call. Ask after the memory has been read.
  static bool is_quick_for(Memory memory);

  [[nodiscard]] bool is_of(Memory memory) const {
    return memory.data() == memory_.data() && memory.size() == memory_.size();
  }

  /// Whether `part` has changed since the last call that returned true, or else since the start. It may also return
  /// true for a change in another part.
  bool has_changed(Memory part);

 private:
  /// Takes the checksums of the blocks that `part` lies in. Returns whether any differs from the last one.
  bool update(Memory part);
  bool update_all_but_watched_pages(Memory part);

  Memory memory_;
  std::size_t lead_;  ///< Blocks start at multiples of their size, so the first one lacks this many bytes.
  std::vector<std::uint64_t> checksums_;
  std::unique_ptr<PageWatch> page_watch_;
  std::uint64_t calls_without_change_ = 0;
};

}  // namespace cleave
