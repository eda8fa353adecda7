#pragma once

#include <memory>
#include <span>

#include "support/immovable.h"

namespace cleave {

using Memory = std::span<const char>;

/// The bytes that two ranges share.
Memory overlap(Memory first, Memory second);

/// Has Linux record which pages of some memory are written to, through any pointer and also by system calls.
///
/// The pages are write-protected with userfaultfd, in the mode where the kernel resolves each fault itself. The first
/// write to a page only loses it that protection, which the page table then shows. No signal or thread is involved.
class PageWatch : Immovable {
 public:
  class Tracker;

  /// Whether memory that has just been read can be watched. It cannot:
  /// - before Linux 6.7, and where userfaultfd is forbidden, as in many containers;
  /// - if it is a file's or is shared, so that another process can write to it;
  /// - while the process has pinned pages, as for RDMA or io_uring, whose writes bypass the page table;
  /// - if it has so few pages that reading them is quicker than a system call.
  static bool suits(Memory memory);

  /// Watches the whole pages in `memory`. Returns null if the memory does not suit, or if another watch has one of its
  /// pages: protecting that page again would hide a write from the other watch.
  static std::unique_ptr<PageWatch> start(Memory memory);

  PageWatch(std::shared_ptr<Tracker> tracker, Memory pages) : tracker_(std::move(tracker)), pages_(pages) {}
  ~PageWatch();

  [[nodiscard]] Memory pages() const { return pages_; }

  /// Whether the watched pages that `part` lies in are known to be as they were at the start.
  [[nodiscard]] bool is_unwritten(Memory part) const;

 private:
  std::shared_ptr<Tracker> tracker_;
  Memory pages_;
};

}  // namespace cleave
