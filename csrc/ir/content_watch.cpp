#include "ir/content_watch.h"

#include <ATen/Context.h>

#include <atomic>
#include <utility>

#include "ir/in_parallel.h"
#include "support/checksum.h"

namespace cleave {
namespace {

/// The first write to a watched page takes about as long as reading it this many times.
constexpr std::uint64_t kReadsWorthAWatch = 8;

/// An accelerator writes to its pinned memory directly, which leaves no trace in the page table.
bool may_be_pinned(Memory memory) {
  try {
    return at::globalContext().isPinnedPtr(memory.data());
  } catch (const c10::Error&) {
    return true;  // CUDA answers no question in a forked child.
  }
}

std::unique_ptr<PageWatch> watch_pages(Memory memory) {
  return ContentWatch::is_quick_for(memory) ? PageWatch::start(memory) : nullptr;
}

}  // namespace

bool ContentWatch::is_quick_for(Memory memory) {
  return PageWatch::suits(memory) && !may_be_pinned(memory);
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
  if (part.empty()) {
    return false;
  }
  if (page_watch_ && !page_watch_->is_unwritten(part)) {
    stop_watching_pages();
  }
  if (page_watch_ ? update_all_but_watched_pages(part) : update(part)) {
    stop_watching_pages();
    if (!is_of(part)) {
      update(memory_);
    }
    return true;
  }
  if (page_watch_) {
    return false;
  }
  // Memory that changes in each step, as in training, is cheaper to read than to watch. So its pages are watched again
  // only once it has stayed the same for a while. If that fails, the next attempt waits twice as long.
  bytes_found_unchanged_ += part.size();
  if (bytes_found_unchanged_ < (kReadsWorthAWatch * memory_.size()) << attempts_) {
    return false;
  }
  ++attempts_;
  page_watch_ = watch_pages(memory_);
  return page_watch_ && update(memory_);
}

void ContentWatch::stop_watching_pages() {
  page_watch_.reset();
  bytes_found_unchanged_ = 0;
  attempts_ = 0;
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
