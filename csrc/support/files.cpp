#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "support/interrupt.h"
#include "support/text.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;

std::string reason(int error) {
  return std::generic_category().message(error);
}

}  // namespace

void require_file(const fs::path& path, std::string_view what) {
  std::error_code ignored;
  if (::access(path.c_str(), R_OK) != 0 || fs::is_directory(path, ignored)) {
    const int error = fs::is_directory(path, ignored) ? EISDIR : errno;
    fail("cannot read the {} {}: {}\n  {}", what, path.string(), reason(error),
         error == EISDIR ? "name one file in it" : "check the path");
  }
}

std::string read_start(const fs::path& path, std::string_view what, std::size_t count) {
  require_file(path, what);
  std::ifstream in(path, std::ios::binary);
  std::string content;
  std::array<char, 1 << 16> buffer{};
  while (in && content.size() < count) {
    in.read(buffer.data(), static_cast<std::streamsize>(std::min(buffer.size(), count - content.size())));
    content.append(buffer.data(), in.gcount());
  }
  return content;
}

std::string read_file(const fs::path& path, std::string_view what, std::size_t limit) {
  std::error_code unknown;  // A pipe has no size.
  const bool is_too_long = fs::file_size(path, unknown) > limit && !unknown;
  std::string content = is_too_long ? "" : read_start(path, what, limit + 1);
  if (is_too_long || content.size() > limit) {
    fail("the {} {} has more than {}, which is the limit\n  check that it is the right file", what, path.string(),
         format_bytes(static_cast<Bytes>(limit)));
  }
  return content;
}

AtomicFile::AtomicFile(const fs::path& path) : path_(path) {
  std::error_code ignored;
  if (fs::exists(path, ignored)) {
    if (!fs::is_regular_file(path, ignored)) {
      fail("cannot write {}: it is not a regular file\n  name a file to write", path.string());
    }
    path_ = fs::canonical(path);  // Writes through a link, and leaves the link.
  }
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  temporary_ = folder / fmt::format(".cleave-{:08x}.tmp", std::random_device()());
  descriptor_ =
      fs::exists("/proc/self/fd", ignored) ? ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kNewFileMode) : -1;
  if (descriptor_ < 0) {
    descriptor_ = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kNewFileMode);
    named_ = descriptor_ >= 0;
    error_ = named_ ? 0 : errno;
  }
  check();
}

AtomicFile::~AtomicFile() {
  ::close(descriptor_);
  if (named_) {
    ::unlink(temporary_.c_str());
  }
}

void AtomicFile::write(const void* data, std::size_t size) noexcept {
  try {
    check_interrupt();
  } catch (...) {
    error_ = ECANCELED;
  }
  for (const char* next = static_cast<const char*>(data); size > 0 && error_ == 0;) {
    const ssize_t written = ::write(descriptor_, next, size);
    if (written < 0) {
      error_ = errno == EINTR ? 0 : errno;
      continue;
    }
    next += written;
    size -= written;
    size_ += written;
  }
}

void AtomicFile::check() const {
  if (error_ != 0) {
    fail("cannot write {}: {}\n  it was not changed; choose a folder that exists, is writable and has room",
         path_.string(), reason(error_));
  }
}

void AtomicFile::require(int result) {
  error_ = result == 0 ? 0 : errno;
  check();
}

void AtomicFile::flush() {
  check();
  require(::fsync(descriptor_));
  check_interrupt();
}

void AtomicFile::commit() {
  if (struct stat old = {}; ::stat(path_.c_str(), &old) == 0) {
    ::fchmod(descriptor_, old.st_mode);
  }
  check();
  require(::fsync(descriptor_));  // Not interruptible: related files may already be committed.
  if (!named_) {                  // linkat cannot replace a file, so link a temporary name and rename that.
    require(::linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", descriptor_).c_str(), AT_FDCWD, temporary_.c_str(),
                     AT_SYMLINK_FOLLOW));
    named_ = true;
  }
  require(::rename(temporary_.c_str(), path_.c_str()));
  named_ = false;
}

void write_file(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content.data(), content.size());
  file.commit();
}

}  // namespace cleave
