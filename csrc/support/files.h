#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "support/fail.h"
#include "support/immovable.h"

namespace cleave {

/// Throws, with the path and the reason, unless it can be read as a file. `what` is its role, such as "model".
void require_file(const std::filesystem::path& path, std::string_view what);

/// A file's first bytes, up to `count` of them.
std::string read_start(const std::filesystem::path& path, std::string_view what, std::size_t count);

/// A file's bytes. Throws if it has more than `limit`.
std::string read_file(const std::filesystem::path& path, std::string_view what, std::size_t limit);

/// The size limit for a config, a plan or a profile. A plan takes about 400 bytes for each node.
inline constexpr std::size_t kLongestDocument = std::size_t{512} << 20;

/// Gives `parse` a file's bytes, and puts the path before its errors.
template <class Parse>
auto parse_file(const std::filesystem::path& path, std::string_view what, const Parse& parse) {
  const std::string text = read_file(path, what, kLongestDocument);
  try {
    return parse(text);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

/// Writes a file that appears whole on `commit`, or not at all. Where O_TMPFILE works, a crash leaves no temporary.
class AtomicFile : Immovable {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  ~AtomicFile();

  /// Never throws, since LibTorch's writer cannot unwind. `check` and `commit` report a failure.
  void write(const void* data, std::size_t size) noexcept;
  void check() const;
  /// Syncs the data to disk, so that a full disk is reported before any of several files is committed.
  void flush();
  void commit();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  void require(int result);

  std::filesystem::path path_;
  std::string temporary_;
  bool named_ = false;
  int descriptor_ = -1;
  int error_ = 0;
  std::size_t size_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace cleave
