#include "support/page_watch.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace cleave {
namespace {

// The requests of ioctl_userfaultfd(2) and PAGEMAP_SCAN(2const). A compiler's own kernel headers are often too old.

using Word = std::uint64_t;

struct Range {
  Word start;
  Word size;
};

struct Handshake {
  Word version = 0xAA;
  Word features = (1U << 13U) | (1U << 15U);  // WP_UNPOPULATED and WP_ASYNC.
  Word requests = 0;
};

struct Registration {
  Range range;
  Word mode = 2;  // WP.
  Word requests = 0;
};

struct Protection {
  Range range;
  Word mode = 1;  // WP.
};

struct Region {
  Word start;
  Word end;
  Word categories;
};

/// Asks for the pages that are in all the `required` categories, after the `inverted` ones are negated.
struct Scan {
  Word size = sizeof(Scan);
  Word flags = 0;
  Word start = 0;
  Word end = 0;
  Word walk_end = 0;
  Word regions = 0;
  Word most_regions = 1;
  Word most_pages = 0;
  Word inverted = 0;
  Word required = 0;
  Word any_of = 0;
  Word reported = 0;
};

constexpr auto kShakeHands = _IOWR(0xAA, 0x3F, Handshake);
constexpr auto kRegister = _IOWR(0xAA, 0, Registration);
constexpr auto kUnregister = _IOR(0xAA, 1, Range);
constexpr auto kProtect = _IOWR(0xAA, 6, Protection);
constexpr auto kScan = _IOWR('f', 16, Scan);

constexpr int kUserModeOnly = 1;  // Needs no privilege. The kernel's own writes are recorded all the same.
constexpr Word kFailUnlessRegistered = 2;
constexpr Word kWritten = 2;
constexpr Word kOfAFile = 4;  // Shared memory counts as one.
constexpr Word kPresent = 8;

Word address_of(const char* byte) {
  return reinterpret_cast<std::uintptr_t>(byte);
}

Range range_of(Memory memory) {
  return {address_of(memory.data()), memory.size()};
}

Word page_size() {
  static const Word size = sysconf(_SC_PAGESIZE);
  return size;
}

/// Whether a file under /proc gives a number other than 0 after `key`.
bool counts_any(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != key) {
  }
  return file >> word && word != "0";
}

/// The process's own count lacks the buffers of an io_uring if it is privileged, so each ring is asked too.
bool has_pinned_pages() {
  const auto is_a_ring_with_buffers = [](const std::filesystem::path& descriptor) {
    std::error_code closed_meanwhile;
    return std::filesystem::read_symlink(descriptor, closed_meanwhile) == "anon_inode:[io_uring]" &&
           counts_any("/proc/self/fdinfo" / descriptor.filename(), "UserBufs:");
  };
  std::error_code error;
  const std::filesystem::directory_iterator descriptors("/proc/self/fd", error);
  return error || counts_any("/proc/self/status", "VmPin:") ||
         std::any_of(begin(descriptors), end(descriptors), is_a_ring_with_buffers);
}

Memory whole_pages_in(Memory memory) {
  const Word skipped = (page_size() - (address_of(memory.data()) % page_size())) % page_size();
  memory = memory.subspan(std::min<std::size_t>(skipped, memory.size()));
  return memory.first(memory.size() / page_size() * page_size());
}

}  // namespace

/// One process's two descriptors, and the ranges that it has protected.
class PageWatch::Tracker : Immovable {
 public:
  Tracker()
      : faults_(static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | kUserModeOnly))),
        page_table_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {
    Handshake handshake;
    is_usable_ = ioctl(faults_, kShakeHands, &handshake) == 0;
  }

  ~Tracker() {
    if (is_of_this_process()) {  // A forked child may have given their numbers to other files.
      close(faults_);
      close(page_table_);
    }
  }

  static std::shared_ptr<Tracker> of_this_process() {
    static std::mutex mutex;
    static std::shared_ptr<Tracker> tracker;
    const std::scoped_lock lock(mutex);
    if (!tracker || !tracker->is_of_this_process()) {
      tracker = std::make_shared<Tracker>();
    }
    return tracker;
  }

  /// Each page must be present, as the page table does not say of any other whether it is private.
  [[nodiscard]] bool can_protect(Memory pages) const {
    const Scan private_pages{.inverted = kOfAFile, .required = kPresent | kOfAFile};
    return is_usable_ && size_of_first_region(pages, private_pages) == pages.size() && !has_pinned_pages();
  }

  bool protect(Memory pages) {
    // Each range can cut a mapping in three, and Linux allows a process 65,530 mappings by default.
    constexpr std::size_t kMostRanges = 8192;
    const Range range = range_of(pages);
    const std::scoped_lock lock(mutex_);
    const auto next = starts_by_end_.upper_bound(range.start);
    const bool is_taken = next != starts_by_end_.end() && next->second < range.start + range.size;
    if (is_taken || starts_by_end_.size() >= kMostRanges) {
      return false;
    }
    Registration registration{range};
    if (ioctl(faults_, kRegister, &registration) != 0) {
      return false;
    }
    Protection protection{range};
    if (ioctl(faults_, kProtect, &protection) != 0) {
      ioctl(faults_, kUnregister, &range);
      return false;
    }
    starts_by_end_.emplace(range.start + range.size, range.start);
    return true;
  }

  void release(Memory pages) {
    if (is_of_this_process()) {
      const Range range = range_of(pages);
      const std::scoped_lock lock(mutex_);
      ioctl(faults_, kUnregister, &range);
      starts_by_end_.erase(range.start + range.size);
    }
  }

  [[nodiscard]] bool is_unwritten(Memory pages) const {
    const Scan written{.flags = kFailUnlessRegistered, .most_pages = 1, .required = kWritten, .reported = kWritten};
    return is_of_this_process() && size_of_first_region(pages, written) == 0;
  }

 private:
  /// A forked child inherits the descriptors, but they still speak of its parent's memory.
  [[nodiscard]] bool is_of_this_process() const { return process_ == getpid(); }

  /// The bytes in the first run of pages that the scan matches. Nothing if the scan fails.
  [[nodiscard]] std::optional<Word> size_of_first_region(Memory pages, Scan scan) const {
    Region region{};
    scan.start = address_of(pages.data());
    scan.end = scan.start + pages.size();
    scan.regions = reinterpret_cast<std::uintptr_t>(&region);
    return ioctl(page_table_, kScan, &scan) < 0 ? std::nullopt : std::optional(region.end - region.start);
  }

  pid_t process_ = getpid();
  int faults_;
  int page_table_;
  bool is_usable_;
  std::mutex mutex_;
  std::map<Word, Word> starts_by_end_;
};

Memory overlap(Memory first, Memory second) {
  const char* const start = std::max(first.data(), second.data(), std::less());
  const char* const end = std::min(first.data() + first.size(), second.data() + second.size(), std::less());
  return std::less()(start, end) ? Memory(start, end) : Memory();
}

bool PageWatch::suits(Memory memory) {
  constexpr std::size_t kFewestPages = 8;
  const Memory pages = whole_pages_in(memory);
  return pages.size() >= kFewestPages * page_size() && Tracker::of_this_process()->can_protect(pages);
}

std::unique_ptr<PageWatch> PageWatch::start(Memory memory) {
  if (!suits(memory)) {
    return nullptr;
  }
  const Memory pages = whole_pages_in(memory);
  std::shared_ptr<Tracker> tracker = Tracker::of_this_process();
  return tracker->protect(pages) ? std::make_unique<PageWatch>(std::move(tracker), pages) : nullptr;
}

PageWatch::~PageWatch() {
  tracker_->release(pages_);
}

bool PageWatch::is_unwritten(Memory part) const {
  part = overlap(part, pages_);
  if (part.empty()) {
    return true;
  }
  const Word start = (part.data() - pages_.data()) / page_size() * page_size();
  const Word end = (part.data() - pages_.data() + part.size() + page_size() - 1) / page_size() * page_size();
  return tracker_->is_unwritten(pages_.subspan(start, end - start));
}

}  // namespace cleave
