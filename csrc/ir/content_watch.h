#pragma once

#include <cstdint>
#include <vector>

#include "support/page_watch.h"

namespace cleave {

/// Notices changes to some memory on the host, whatever pointer or process made them.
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
  void stop_watching_pages();

  Memory memory_;
  std::size_t lead_;  ///< Blocks start at multiples of their size, so the first one lacks this many bytes.
  std::vector<std::uint64_t> checksums_;
  std::unique_ptr<PageWatch> page_watch_;
  std::uint64_t bytes_found_unchanged_ = 0;  ///< By their checksums, since the last write.
  unsigned attempts_ = 0;                    ///< To watch the pages, since then.
};

}  // namespace cleave
