#include "io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "core/fail.h"
#include "core/interrupt.h"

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
    fail("cannot read the {} {}: {}\n  check the path", what, path.string(), reason(error));
  }
}

std::string read_file(const fs::path& path, std::string_view what, std::size_t limit) {
  require_file(path, what);
  std::ifstream in(path, std::ios::binary);
  std::string content;
  std::array<char, 1 << 16> buffer{};
  while (in && content.size() < limit) {
    in.read(buffer.data(), static_cast<std::streamsize>(std::min(buffer.size(), limit - content.size())));
    content.append(buffer.data(), in.gcount());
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
    fail("cannot write {}: {}\n  nothing was changed; choose a folder that exists, is writable and has room",
         path_.string(), reason(error_));
  }
}

void AtomicFile::commit() {
  const auto step = [&](int result) {
    error_ = result == 0 ? 0 : errno;
    check();
  };
  check_interrupt();
  check();
  if (struct stat old = {}; ::stat(path_.c_str(), &old) == 0) {
    ::fchmod(descriptor_, old.st_mode);
  }
  step(::fsync(descriptor_));
  if (!named_) {
    step(::linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", descriptor_).c_str(), AT_FDCWD, temporary_.c_str(),
                  AT_SYMLINK_FOLLOW));
    named_ = true;
  }
  step(::rename(temporary_.c_str(), path_.c_str()));
  named_ = false;
}

std::size_t AtomicFile::read(std::uint64_t position, void* data, std::size_t size) const {
  std::size_t done = 0;
  for (ssize_t count = 1; done < size && count > 0; done += std::max<ssize_t>(count, 0)) {
    count = ::pread(descriptor_, static_cast<char*>(data) + done, size - done, static_cast<off_t>(position + done));
  }
  return done;
}

void write_file(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content.data(), content.size());
  file.commit();
}

}  // namespace cleave
