#include "ir/content_watch.h"

#include <ATen/Context.h>

#include <atomic>
#include <bit>
#include <utility>

#include "ir/in_parallel.h"
#include "support/checksum.h"

namespace cleave {
namespace {

/// A device writes to pinned memory directly, which leaves no trace in the page table.
bool is_pinned(Memory memory) {
  return at::globalContext().isPinnedPtr(memory.data());
}

std::unique_ptr<PageWatch> watch_pages(Memory memory) {
  return is_pinned(memory) ? nullptr : PageWatch::start(memory);
}

}  // namespace

bool ContentWatch::is_quick_for(Memory memory) {
  return !is_pinned(memory) && PageWatch::suits(memory);
}

ContentWatch::ContentWatch(Memory memory)
    : memory_(memory),
      lead_(reinterpret_cast<std::uintptr_t>(memory.data()) % kChecksumBlock),
      checksums_((lead_ + memory.size() + kChecksumBlock - 1) / kChecksumBlock),
      page_watch_(watch_pages(memory)) {
  update(memory_);
}

bool ContentWatch::has_changed(Memory part) {
  part = overlap(part, memory_);
  if (page_watch_ && !page_watch_->is_unwritten(part)) {
    page_watch_.reset();
    calls_without_change_ = 0;
  }
  bool is_changed = page_watch_ ? update_all_but_watched_pages(part) : update(part);
  if (is_changed) {
    page_watch_.reset();
    calls_without_change_ = 0;
    if (!is_of(part)) {
      update(memory_);
    }
  } else if (!page_watch_ && std::has_single_bit(++calls_without_change_)) {
    // Writes to watched pages are slow, so memory that changes in each step, as in training, is not watched. What
    // prevents a watch may pass, so it is tried again, ever more rarely.
    page_watch_ = watch_pages(memory_);
    is_changed = page_watch_ && update(memory_);
  }
  return is_changed;
}

bool ContentWatch::update_all_but_watched_pages(Memory part) {
  const Memory pages = page_watch_->pages();
  const bool has_other_head = update(overlap(part, {memory_.data(), pages.data()}));
  const bool has_other_tail = update(overlap(part, memory_.subspan(pages.data() - memory_.data() + pages.size())));
  return has_other_head || has_other_tail;
}

bool ContentWatch::update(Memory part) {
  if (part.empty()) {
    return false;
  }
  constexpr std::int64_t kBlocksWorthAThread = 32;
  const std::size_t start = lead_ + (part.data() - memory_.data());
  const std::size_t skipped = start / kChecksumBlock;
  const auto blocks = static_cast<std::int64_t>(((start + part.size() - 1) / kChecksumBlock) + 1 - skipped);
  std::atomic<bool> differs = false;
  in_parallel(blocks, kBlocksWorthAThread, [&](std::int64_t first, std::int64_t end) {
    for (std::size_t block = skipped + first; block < skipped + end; ++block) {
      const std::size_t from = std::max(block * kChecksumBlock, lead_) - lead_;
      const std::size_t to = std::min(((block + 1) * kChecksumBlock) - lead_, memory_.size());
      const std::uint64_t checksum = checksum_of(memory_.subspan(from, to - from));
      if (std::exchange(checksums_[block], checksum) != checksum) {
        differs.store(true, std::memory_order_relaxed);
      }
    }
  });
  return differs;
}

}  // namespace cleave
