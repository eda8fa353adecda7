#include "support/mapped_ranges.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>
#include <vector>

#include "support/fail.h"

namespace cleave {

WatchedFile::WatchedFile(std::string path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  ::fstat(descriptor_, &opened_);
}

WatchedFile::~WatchedFile() {
  ::close(descriptor_);
}

void WatchedFile::fail_as_changed() const {
  fail("{} has changed or was cut short, and the model reads its weights from there\n  load the model again", path_);
}

void WatchedFile::check() const {
  struct stat now = {};
  const auto differ = [](const timespec& a, const timespec& b) {
    return a.tv_sec != b.tv_sec || a.tv_nsec != b.tv_nsec;
  };
  // A writer can set the time of modification back, but not that of the last change. Losing a name changes that too.
  if (::fstat(descriptor_, &now) != 0 || now.st_size != opened_.st_size || differ(now.st_mtim, opened_.st_mtim) ||
      (now.st_nlink == opened_.st_nlink && differ(now.st_ctim, opened_.st_ctim))) {
    fail_as_changed();
  }
}

void WatchedFile::read(std::size_t offset, void* data, std::size_t size) const {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count =
        ::pread(descriptor_, static_cast<char*>(data) + done, size - done, static_cast<off_t>(offset + done));
    if (count == 0) {
      fail_as_changed();
    }
    if (count < 0 && errno != EINTR) {
      fail("cannot read weights from {}: {}\n  load the model again", path_, std::generic_category().message(errno));
    }
    done += std::max<ssize_t>(count, 0);
  }
  check();
}

MappedRanges::MappedRanges() {
  std::ifstream table("/proc/self/maps");
  for (std::string line; std::getline(table, line);) {  // start-end permissions offset device inode path
    std::istringstream fields(line);
    Range range;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::string device;
    fields >> std::hex >> range.start >> dash >> end >> permissions >> range.offset >> device >> std::dec >>
        range.inode >> std::ws;
    if (std::getline(fields, range.path) && range.inode != 0 && permissions.ends_with('p')) {
      ranges_.emplace(end, std::move(range));
    }
  }
}

std::optional<FileRange> MappedRanges::find(const void* data, std::size_t size) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const auto found = ranges_.upper_bound(start);
  if (size == 0 || found == ranges_.end() || found->second.start > start || size > found->first - start) {
    return std::nullopt;
  }
  const Range& range = found->second;
  std::shared_ptr<const WatchedFile>& file = files_[range.path];
  if (!file) {
    file = std::make_shared<WatchedFile>(range.path);
  }
  const std::size_t offset = range.offset + (start - range.start);
  const struct stat& status = file->status();
  if (!S_ISREG(status.st_mode) || status.st_ino != range.inode || std::cmp_greater(offset + size, status.st_size)) {
    return std::nullopt;
  }
  return FileRange{file, offset};
}

bool is_unwritten(const void* data, std::size_t size) {
  // The kernel's page table has a word for each page. One that was written to has become the process's own.
  constexpr std::uint64_t kPresent = std::uint64_t{1} << 63;
  constexpr std::uint64_t kSwapped = std::uint64_t{1} << 62;
  constexpr std::uint64_t kOfAFile = std::uint64_t{1} << 61;
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  std::vector<std::uint64_t> words(((start + size + page - 1) / page) - (start / page));
  const WatchedFile table("/proc/self/pagemap");
  const std::size_t bytes = words.size() * sizeof(std::uint64_t);
  return std::cmp_equal(
             ::pread(table.descriptor(), words.data(), bytes, static_cast<off_t>(start / page * sizeof(std::uint64_t))),
             bytes) &&
         std::ranges::none_of(
             words, [](std::uint64_t word) { return (word & (kPresent | kSwapped)) != 0 && (word & kOfAFile) == 0; });
}

}  // namespace cleave
